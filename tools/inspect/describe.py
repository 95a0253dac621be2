"""`specc inspect`, which describes what a bundle holds."""

import json
from dataclasses import asdict, replace
from typing import Any

from specc.models.architecture import Architecture
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.flat_architecture import flatten
from specc.runtime.bundle.manifest import Manifest, ModelEntry, Quality
from specc.runtime.text.chat.chat_format import ChatFormat

_HEADS = {
    "eagle3": "EAGLE-3, on the inputs of the target's layers {layers}",
    "block": "a block of {block_size}, on the inputs of the target's layers {layers}",
    "mtp": "multi-token prediction, on the target's output",
    "assistant": "an assistant, on the target's output and KV cache",
}


def describe(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    chat = ChatFormat.of(bundle.tokenizer, manifest.text, has_tools=True)

    def model(architecture: Architecture, *shares: ModelEntry) -> dict[str, Any]:
        return {
            "name": shares[0].name,
            "revision": shares[0].revision,
            "architecture": flatten(architecture),
            "draft_head": shares[0].draft_head and asdict(shares[0].draft_head),
            "types": shares[0].types,
            "exact": shares[0].exact or manifest.backend == "onnxruntime",
            "quality": shares[0].quality and asdict(shares[0].quality),
            "weight_bytes": sum(manifest.files[share.weights].size for share in shares),
            "kv_bytes_per_token": sum(share.kv_bytes_per_token for share in shares),
            "recurrent_bytes": sum(share.recurrent_bytes for share in shares),
        }

    return {
        "version": manifest.version,
        "backend": manifest.backend,
        "target": model(_whole_architecture(manifest), manifest.target, *manifest.other_ranks),
        "stages": manifest.stages,
        "tensor_parallel": manifest.tensor_parallel,
        "drafters": [model(entry.architecture, entry) for entry in manifest.drafters],
        "encoder": manifest.encoder and model(manifest.encoder.architecture, manifest.encoder),
        "has_chat_template": manifest.text.chat_template is not None,
        "tool_format": chat and chat.proven_format,
        "stop_token_ids": manifest.text.stop_token_ids,
        "generation_config": manifest.text.generation_config,
    }


def _whole_architecture(manifest: Manifest) -> Architecture:
    """Joins the ranks' shares of the target."""
    last, shards = manifest.target.architecture, manifest.tensor_parallel
    stages = [*(rank.architecture for rank in manifest.other_ranks[shards - 1 :: shards]), last]
    whole = replace(last, layers=tuple(layer for stage in stages for layer in stage.layers))
    if shards == 1:
        return whole
    heads, kv_heads = last.attention.heads * shards, last.attention.kv_heads * shards
    return whole.with_attention(heads=heads, kv_heads=kv_heads).with_mlp(
        size=last.mlp.size * shards
    )


def format_description(description: dict[str, Any]) -> str:
    lines = [f"format {description['version']}, {description['backend']} back end, checksums match"]
    drafters = [("drafter", model) for model in description["drafters"]]
    for role, model in [("target", description["target"]), *drafters]:
        lines += [
            f"{role}: {model['name']}" + (f" at {model['revision']}" if model["revision"] else ""),
            "  {family}: {layers} layers, hidden size {hidden_size}, {heads} heads ({kv_heads} "
            "key-value) of size {head_size}".format_map(model["architecture"]),
            "  vocabulary {vocab_size:,}, context {context_length:,}".format_map(
                model["architecture"]
            ),
            f"  {model['types']['weights']} weights: {model['weight_bytes'] / 1e6:,.1f} MB; "
            f"{model['types']['kv']} cache: {model['kv_bytes_per_token'] / 1e3:,.1f} kB a token",
        ]
        if role == "target" and description["backend"] != "onnxruntime":
            lines.append(
                f"  exact on a GPU: {'to the bit' if model['exact'] else 'up to rounding'}"
            )
        if quality := model["quality"]:
            lines.append(f"  quality: {Quality(**quality).summary}")
            lines += [f"  cured by {cure}" for cure in quality["cures"]]
        if size := model["recurrent_bytes"]:
            lines.append(f"  recurrent state: {size / 1e6:,.1f} MB a sequence")
        if head := model["draft_head"]:
            layers = ", ".join(map(str, head["feature_layers"]))
            lines.append(f"  draft head: {_HEADS[head['kind']].format(**head, layers=layers)}")
    if encoder := description["encoder"]:
        lines.append(
            f"vision encoder: {encoder['architecture']['layers']} layers, "
            f"{encoder['types']['weights']} weights: {encoder['weight_bytes'] / 1e6:,.1f} MB"
        )
    if (ranks := description["stages"] * description["tensor_parallel"]) > 1:
        lines.append(f"for {ranks} ranks, in {description['stages']} stages")
    template = "yes" if description["has_chat_template"] else "no"
    lines.append(f"chat template: {template}; stop tokens: {description['stop_token_ids']}")
    if description["has_chat_template"]:
        lines.append(f"tool calls: {description['tool_format'] or 'in no format that specc reads'}")
    if settings := description["generation_config"]:
        listed = ", ".join(f"{name} {json.dumps(value)}" for name, value in settings.items())
        lines.append(f"the checkpoint's sampling settings: {listed}")
    return "\n".join(lines)
