"""Real exporters, each with the packages that it pins laid over our own."""

import os
import subprocess
import sys
from pathlib import Path

_REQUESTS = ["requests", "urllib3", "certifi", "charset_normalizer"]
PACKAGES = {
    "optimum": [
        *("optimum-onnx==0.1.0", "optimum==2.1.0", "transformers==4.57.6"),
        *("huggingface_hub==0.36.0", "tokenizers==0.22.1", *_REQUESTS),
    ],
    # Of the age of most onnx/ folders on the hub, and still able to write the merged form.
    "old optimum": [
        *("optimum==1.17.1", "transformers==4.37.2", "huggingface_hub==0.23.5"),
        *("tokenizers==0.15.2", "coloredlogs", "humanfriendly", *_REQUESTS),
    ],
    "genai": ["onnxruntime-genai==0.18.0"],
}
CASES = {
    "optimum": [
        *(f"{family}/optimum past" for family in ("llama 3", "qwen2", "qwen3", "phi3", "gemma")),
        *("gpt2/optimum past", "opt/optimum past", "mistral, long/optimum past"),
        *("llama/optimum no-past", "llama 3/optimum fp16"),
    ],
    "old optimum": ["gpt2/optimum merged", "mistral/optimum merged", "mistral/torch script"],
    "genai": [
        *(f"{family}/genai fp32" for family in ("llama 3", "qwen2", "qwen3", "phi3", "gemma")),
        *("qwen3/genai int4", "llama 3/genai int4,is_symmetric=false", "llama 3/genai int8"),
        *(
            "llama 3/genai fp16",
            "llama 3/torch dynamo",
            "mistral/torch opset23",
            "gpt2/torch eager",
            "llama 3/torch bf16",
        ),
    ],
}


def run_module(*arguments, **options):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def install(environment, site):
    packages = PACKAGES[environment]
    run_module("pip", "install", "--no-deps", "--no-compile", "--target", site, *packages)
    return site


def export_all(environment, folder):
    site = install(environment, folder / "site")
    path = os.pathsep.join(map(str, (site, Path(__file__).parents[2])))
    variables = os.environ | {"PYTHONPATH": path}
    run_module("support.files.run_exporter", folder, *CASES[environment], env=variables)
