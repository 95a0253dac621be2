"""python -m support.files.run_exporter FOLDER CASE...

Writes each case, "family/exporter form", into that subfolder of FOLDER with a real exporter. It
runs in a process of its own, since the exporters need other versions of transformers than ours.
"""

import functools
import runpy
import sys
from pathlib import Path

import torch

from support import tiny


def with_optimum(checkpoint, output, form):
    from optimum.exporters.onnx import main_export

    if "dynamo" not in getattr(torch.onnx.export, "keywords", ()):  # older releases expect this
        torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    task = "text-generation" if form == "no-past" else "text-generation-with-past"
    options = {"merged": {"legacy": True}, "fp16": {"dtype": "fp16"}}.get(form, {})
    main_export(checkpoint, output, task=task, do_validation=False, **options)


def with_genai(checkpoint, output, form):
    precision, *extras = form.split(",")
    sys.argv = ["builder", "-i", checkpoint, "-o", output, "-c", output, "-p", precision]
    sys.argv += ["-e", "cpu", "--extra_options", "hf_token=false", "hf_remote=false", *extras]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def with_torch(checkpoint, output, form):
    from transformers import AutoModelForCausalLM

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            attention = "eager" if form in ("eager", "script") else "sdpa"
            self.model = AutoModelForCausalLM.from_pretrained(
                checkpoint, attn_implementation=attention
            ).to(torch.bfloat16 if form == "bf16" else torch.float32)

        def forward(self, tokens):
            return self.model(tokens, use_cache=False).logits

    options = {"dynamic_shapes": [{1: torch.export.Dim.DYNAMIC}]}
    if "script" in form:
        options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {1: "length"}}}
    elif "opset23" in form:
        options["opset_version"] = 23
    Path(output).mkdir()
    example = (torch.arange(8)[None],)
    torch.onnx.export(Logits().eval(), example, f"{output}/model.onnx", **options)


def make_model(name):
    family, _, long = name.partition(", ")
    changes = {"max_position_embeddings": 6000, "sliding_window": 3000} if long else {}
    # Spare rows, for the special tokens that some exporters add to the tokenizer.
    return tiny.family_model(family, vocab_size=264, eos_token_id=tiny.END_TOKEN, **changes)


def main(folder, *cases):
    exporters = {"optimum": with_optimum, "genai": with_genai, "torch": with_torch}
    for case in cases:
        output = Path(folder) / case
        if not output.parent.exists():
            model = make_model(output.parent.name)
            tiny.save(model, output.parent)
        exporter, form = output.name.split()
        exporters[exporter](str(output.parent), str(output), form)


if __name__ == "__main__":
    main(*sys.argv[1:])
