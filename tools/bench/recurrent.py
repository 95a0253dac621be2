"""Time passes of the checkpoint in FOLDER. If there is none, write one with random weights."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from specc.compiler.bundling import compile_bundle
from specc.compiler.output.staging import staged
from specc.models.families import FAMILIES
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runners
from specc.runtime.execution.sequence import NO_PARENT
from specc.tools.bench.report import format_table
from specc.tools.bench.roofline import pass_timer
from specc.tools.bench.timing import against_first
from specc.tools.command import flag, note, positive
from specc.tools.main import main as run

QWEN3_5_2B: Mapping[str, Any] = {
    **{"vocab_size": 248_320, "hidden_size": 2048, "intermediate_size": 6144},
    **{"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2},
    **{"linear_num_value_heads": 16, "max_position_embeddings": 262_144},
    "tie_word_embeddings": True,
}
GRANITE_H_350M: Mapping[str, Any] = {
    **{"vocab_size": 100_352, "hidden_size": 768, "shared_intermediate_size": 2048},
    **{"num_hidden_layers": 32, "num_attention_heads": 12, "num_key_value_heads": 4},
    **{"mamba_n_heads": 48, "mamba_d_state": 128, "max_position_embeddings": 32_768},
    **{"num_local_experts": 0, "num_experts_per_tok": 0, "tie_word_embeddings": True},
    **{"intermediate_size": 2048, "position_embedding_type": "nope"},
    "layer_types": ["attention" if layer in (10, 13, 17, 27) else "mamba" for layer in range(32)],
}
_SHAPES = {
    "qwen3.5-2b": ("qwen3_5_text", QWEN3_5_2B),
    "granite-4.0-h-350m": ("granitemoehybrid", GRANITE_H_350M),
}
_PROMPT_TOKENS = 128
_NODES = (1, 4, 8, 16)  # Each count includes the root.


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@flag(
    "--tokenizer",
    "Give the random model this tokenizer.",
    default="HuggingFaceTB/SmolLM2-135M-Instruct",
)
@flag("--like", "Give it this model's shapes.", type=click.Choice(_SHAPES), default="qwen3.5-2b")
@flag("--rounds", "Take the median of this many turns.", type=positive, default=40)
def main(folder: Path, tokenizer: str, like: str, rounds: int) -> None:
    if not folder.exists():
        write_random_model(folder, tokenizer, *_SHAPES[like])
    with tempfile.TemporaryDirectory(dir=".") as scratch, ExitStack() as held:
        compile_bundle(str(folder), Path(scratch) / "bundle", no_draft=True, announce=note)
        (target,) = open_runners(*open_bundle(Path(scratch) / "bundle"))
        timers = {}
        for nodes in _NODES:
            # The tree is a path with a leaf beside each node. The next pass replays that path.
            parents = [NO_PARENT, *(row - row % 2 for row in range(nodes - 1))]
            score = held.enter_context(pass_timer(target, _PROMPT_TOKENS))
            timers[nodes] = partial(score, parents, range(0, nodes, 2))
        rows = [["nodes", "ms", "of one node's"], *against_first(timers, rounds, ".2f")]
    click.echo(format_table(rows, labels=1))


def write_random_model(folder: Path, tokenizer: str, family: str, sizes: Mapping[str, Any]) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    if FAMILIES[family].has_mtp:  # llama.cpp's converter needs the head.
        model.config.mtp_num_hidden_layers, model.mtp = 1, mtp_head_like(model.model)
    with staged(folder) as output:
        model.save_pretrained(output)
        if kinds := sizes.get("layer_types"):  # The converter knows only the published names.
            path = output / "config.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | {"layer_types": kinds}))
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(output)


def mtp_head_like(decoder: Any) -> nn.Module:
    """Builds an MTP head, which transformers lacks, from copies of a Qwen3.5's last layers."""
    hidden = len(decoder.norm.weight)
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    return nn.ModuleDict(
        {
            "fc": nn.Linear(2 * hidden, hidden, bias=False, dtype=decoder.dtype),
            "layers": deepcopy(decoder.layers[-1:]),
            **{name: deepcopy(decoder.norm) for name in norms},
        }
    )


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
