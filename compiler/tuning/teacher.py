"""The target, which answers the prompts through the batched runtime."""

import glob
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

import torch

from specc.compiler.bundling import compile_bundle
from specc.compiler.lowering.precision import weight_bytes
from specc.compiler.sources.base import Announce, Source
from specc.compiler.sources.opening import open_source
from specc.compiler.sources.text.text_assets import TextAssets
from specc.compiler.tuning.folder import Answer
from specc.runtime.bundle.files import Bundle, checksum
from specc.runtime.bundle.manifest import MANIFEST_NAME, Manifest
from specc.runtime.errors import SpeccError
from specc.runtime.options import CacheOptions, Hardware, Options
from specc.runtime.scheduling.service import Service
from specc.runtime.streams import Stream, start_ahead
from specc.runtime.system import map_file
from specc.runtime.text.prompts import Prompt, PromptEncoder

TOP_TOKENS = 8


def fingerprint(source: str) -> str:
    """Identifies a model by its hub name, or by a checksum of its local files."""
    path = Path(source)
    if not path.exists():
        return source
    files = (
        [*path.glob("*.safetensors"), *path.glob("*.json")]
        if path.is_dir()
        else [*path.parent.glob(f"{glob.escape(path.name)}*")]
    )
    return checksum(map(map_file, sorted(filter(Path.is_file, files))))


class Teacher:
    """Opening the target is quick, since a source is compiled only when it has to answer."""

    def __init__(self, source: str, announce: Announce) -> None:
        self._source = source
        self._announce = announce
        self._is_bundle = (Path(source) / MANIFEST_NAME).is_file()
        if self._is_bundle:
            manifest = Manifest.read(source)
            target, entry = manifest.target, manifest.text
            if manifest.world_size > 1:
                raise SpeccError(f"{source} is distributed; tune with a bundle for one process")
            self.name, context = target.name, target.context_length
            self.revision = target.revision
            self.weight_bytes = manifest.files[target.weights].size
            tokenizer = Bundle(source, only=[entry.tokenizer]).tokenizer
            self.text = TextAssets.of(tokenizer.to_str(), entry)
        else:
            model = open_source(source, announce)
            self.name, context = source, model.architecture.context_length
            self.revision = None
            weights = "fp16" if torch.cuda.is_available() else "int8"
            self.weight_bytes = weight_bytes(model.architecture, weights)
            self.text = model.read_text_assets()
        self.encoder = PromptEncoder(self.text.tokenizer, self.text.entry(), context)

    def open_checkpoint(self) -> Source:
        """Opens the target's source. A bundle's weights are packed, so they come from the hub."""
        if self._is_bundle and self.revision is None:
            raise SpeccError(
                f"a head needs the target's own weights, and {self._source} was not compiled from "
                f"the hub; name the checkpoint {self.name} in its place"
            )
        return open_source(self.name, self._announce, self.revision)

    def compile(self, scratch: Path, drafts: Sequence[str] = ()) -> None:
        if not scratch.exists():
            backend = "torch" if torch.cuda.is_available() else "onnxruntime"
            compile_bundle(
                self.name,
                scratch,
                drafts=drafts,
                backend=backend,
                revision=self.revision,
                announce=self._announce,
            )

    def answer(
        self, prompts: Sequence[Prompt], raw: bool, max_tokens: int, scratch: Path
    ) -> Generator[Answer, None, None]:
        """Yields greedy answers in order. A bundle that it compiles stays at `scratch`."""
        if not self._is_bundle:
            self.compile(scratch)
        options = Options(raw=raw, max_tokens=max_tokens, logprobs=TOP_TOKENS)
        path = self._source if self._is_bundle else scratch
        with closing(Service.open(path, Hardware(), CacheOptions(fills_gpu=False))) as service:
            jobs = (service.prepare(prompt, options) for prompt in prompts)
            for prompt, stream in start_ahead(
                (job.request.tokens, Stream(service, job)) for job in jobs
            ):
                entries = stream.result().logprobs or []
                yield Answer(
                    prompt=list(prompt),
                    tokens=[entry.token_id for entry in entries],
                    top_tokens=[entry.top_token_ids for entry in entries],
                    top_probabilities=[
                        [round(math.exp(logprob), 5) for logprob in entry.top_logprobs]
                        for entry in entries
                    ],
                )
