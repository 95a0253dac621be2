"""Reads a checkpoint's own multi-token prediction head, whose tensors lie among the target's."""

from specc.compiler.sources.checkpoints.checkpoint import CheckpointSource
from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.sources.weights import Stored
from specc.models.head_formats import mtp_format


class MtpSource(HeadSource):
    def __init__(self, target: CheckpointSource) -> None:
        self._target = self._checkpoint = target
        self.name, self.revision = f"the MTP head of {target.name}", target.revision
        self.stored_as = target.stored_as
        self._config = target.config
        self.stated, self.design, self._family = mtp_format(target.architecture)

    @property
    def stored(self) -> dict[str, Stored]:
        return self._checkpoint.mtp_tensors
