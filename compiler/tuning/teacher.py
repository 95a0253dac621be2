"""The target, which answers the prompts through the batched runtime."""

import glob
import math
import shutil
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

import torch
import xxhash
from tokenizers import Tokenizer

from specc.compiler.compile import compile_bundle
from specc.compiler.sources.source import Announce, open_source
from specc.compiler.sources.text_assets import TextAssets
from specc.compiler.tuning.folder import Answer
from specc.models.decoder import parameter_shapes
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import MANIFEST_NAME
from specc.runtime.engines.backends import Hardware
from specc.runtime.errors import SpeccError
from specc.runtime.execution.sequence import CacheOptions
from specc.runtime.options import Options
from specc.runtime.scheduling.service import Service
from specc.runtime.streams import Stream, start_ahead
from specc.runtime.text.prompts import Prompt, PromptEncoder

TOP_TOKENS = 8


def fingerprint(source: str) -> str:
    """A hub name, or what the files of a local model hold."""
    path = Path(source)
    if not path.exists():
        return source
    files = (
        [*path.glob("*.safetensors"), *path.glob("*.json")]
        if path.is_dir()
        else [*path.parent.glob(f"{glob.escape(path.name)}*")]
    )
    digest = xxhash.xxh3_64()
    for name in sorted(filter(Path.is_file, files)):
        with name.open("rb") as file:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
    return digest.hexdigest()


class Teacher:
    """Opening one is quick. It is compiled, if it is no bundle, only when it has to answer."""

    def __init__(self, source: str, announce: Announce) -> None:
        self._source = source
        self._announce = announce
        self._is_bundle = (Path(source) / MANIFEST_NAME).is_file()
        if self._is_bundle:
            bundle = Bundle(source)
            target, entry = bundle.manifest.target, bundle.manifest.text
            if bundle.manifest.world_size > 1:
                raise SpeccError(f"{source} is distributed; tune with a bundle for one process")
            self.name, context = target.name, target.context_length
            self.weight_bytes = bundle.manifest.files[target.weights].size
            self.text = TextAssets(
                tokenizer_json=bundle.tokenizer.to_str(),
                chat_template=entry.chat_template,
                special_tokens=entry.special_tokens,
                stop_token_ids=entry.stop_token_ids,
            )
        else:
            model = open_source(source, announce)
            self.name, context = source, model.architecture.context_length
            weights = sum(shape.numel() for shape in parameter_shapes(model.architecture).values())
            self.weight_bytes = weights * (2 if torch.cuda.is_available() else 1)
            self.text = model.read_text_assets()
        tokenizer = Tokenizer.from_str(self.text.tokenizer_json)
        self.encoder = PromptEncoder(tokenizer, self.text.entry(), context)

    def answer(
        self, prompts: Sequence[Prompt], raw: bool, max_tokens: int, scratch: Path
    ) -> Generator[Answer, None, None]:
        """Greedily, and in order. A bundle that it makes stays at `scratch` until `forget`."""
        if not (self._is_bundle or scratch.exists()):
            backend = "torch" if torch.cuda.is_available() else "onnxruntime"
            compile_bundle(self._source, scratch, backend=backend, announce=self._announce)
        options = Options(raw=raw, max_tokens=max_tokens, logprobs=TOP_TOKENS)
        path = self._source if self._is_bundle else scratch
        with closing(Service.open(path, Hardware(), CacheOptions())) as service:
            jobs = (service.prepare(prompt, options) for prompt in prompts)
            for prompt, stream in start_ahead(
                (job.request.text, Stream(service, job)) for job in jobs
            ):
                entries = stream.result().logprobs or []
                yield Answer(
                    prompt=prompt,
                    tokens=[entry.token_id for entry in entries],
                    top_tokens=[entry.top_token_ids for entry in entries],
                    top_probabilities=[
                        [round(math.exp(logprob), 5) for logprob in entry.top_logprobs]
                        for entry in entries
                    ],
                )

    @staticmethod
    def forget(scratch: Path) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
