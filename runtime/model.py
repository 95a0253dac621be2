"""The Python interface: prompts in, text out."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from typing_extensions import Self

from specc.runtime.options import CacheOptions, DiskOptions, Hardware, Options
from specc.runtime.results import Result
from specc.runtime.scheduling.jobs import Job
from specc.runtime.scheduling.messages import GenerationRequest
from specc.runtime.scheduling.service import Service
from specc.runtime.store.locating import ModelChoice
from specc.runtime.store.recipe import Location
from specc.runtime.streams import AsyncStream, Stream
from specc.runtime.text.generation_config import checkpoint_defaults
from specc.runtime.text.prompts import Prompt


def load(
    bundle: str | os.PathLike[str],
    *,
    threads: int | None = None,
    device: str | None = None,
    memory_budget: int | str | None = None,
    cache_tokens: int | None = None,
    prefix_sharing: bool = True,
    prefix_cache_dir: str | os.PathLike[str] | None = None,
    prefix_cache_size: int | str | None = None,
    generation_config: bool = False,
    draft: Location | Sequence[Location] | None = None,
    no_draft: bool = False,
    revision: str | None = None,
    weights: str | None = None,
) -> "Model":
    """Opens a bundle, or any SOURCE, which is compiled once with the last four arguments.

    By default it uses the first GPU if the bundle can, and otherwise every core that it may. Its
    requests share a cache of `cache_tokens`, on a CPU by default one context. Layers that do not
    fit in `memory_budget` are streamed. With a distributed bundle, it returns only on rank 0.
    With `prefix_cache_dir`, cached prefixes are also kept on the disk, for later processes.
    With `generation_config`, the checkpoint's own sampling settings are the requests' defaults.
    """
    hardware = Hardware(threads, device, memory_budget)
    disk = DiskOptions.of(prefix_cache_dir, prefix_cache_size)
    cache = CacheOptions(cache_tokens, prefix_sharing, disk=disk)
    choice = ModelChoice(bundle, draft or (), no_draft, revision, weights)
    log = logging.getLogger("specc")
    path = choice.locate(hardware, log.info, log.warning)
    defaults = checkpoint_defaults(path) if generation_config else {}
    return Model(Service.open(path, hardware, cache), defaults)


class Model:
    """A loaded bundle; get one from `load`. Requests from any threads and tasks run as a batch."""

    def __init__(self, service: Service, defaults: Mapping[str, Any] = {}) -> None:
        self._service = service
        self._defaults = defaults

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answers a string, a list of messages, or token ids. docs/usage.md lists the options."""
        with closing(self.stream(prompt, **options)) as stream:
            return stream.result()

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Starts an answer, and returns its text as it is written. Bad input raises here."""
        return Stream(self._service, self._service.prepare(prompt, self._options(options)))

    async def generate_async(self, prompt: Prompt, **options: Any) -> Result:
        with closing(self.stream_async(prompt, **options)) as stream:
            return await stream.result()

    def stream_async(self, prompt: Prompt, **options: Any) -> AsyncStream:
        """Starts an answer for `async for`. Call it inside the event loop that will read it.

        Another thread prepares a long prompt, images or a grammar, so a read may refuse those.
        """
        service, checked = self._service, self._options(options)
        rendered = service.encoder.render(prompt, checked)

        def prepare() -> Job:
            return service.jobs(GenerationRequest([service.encoder.tokenize(rendered)], checked))[0]

        is_slow = rendered.is_long or rendered.pictures or checked.is_constrained
        return AsyncStream(service, prepare if is_slow else prepare())

    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        """Returns the prompt's tokens, as `generate` would give them to the model."""
        encoder = self._service.encoder
        return encoder.tokenize(encoder.render(prompt, self._options(options))).tokens

    def close(self) -> None:
        """Frees the weights and the cache. Requests that have not finished get an error."""
        self._service.close()

    def _options(self, given: dict[str, Any]) -> Options:
        return Options.of({**self._defaults, **given})
