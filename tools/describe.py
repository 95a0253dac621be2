"""`specc inspect`: what a bundle holds."""

from typing import Any

from specc.runtime.bundle import Bundle
from specc.runtime.manifest import ModelEntry


def describe(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest

    def model(entry: ModelEntry) -> dict[str, Any]:
        return {
            "name": entry.name,
            "architecture": entry.architecture,
            "types": entry.types,
            "weight_bytes": manifest.files[entry.weights].size,
            "kv_bytes_per_token": entry.kv_bytes_per_token,
        }

    shares = [manifest.target, *manifest.other_ranks]
    shards = manifest.tensor_parallel
    architecture = {
        **manifest.target.architecture,
        **{
            key: manifest.target.architecture[key] * shards
            for key in ("heads", "kv_heads", "mlp_size")
        },
    }
    stages = [*shares[shards::shards], manifest.target]
    architecture["layers"] = sum(stage.layers for stage in stages)
    if architecture.get("windows"):
        architecture["windows"] = [w for stage in stages for w in stage.architecture["windows"]]
    totals = {
        key: sum(model(share)[key] for share in shares)
        for key in ("weight_bytes", "kv_bytes_per_token")
    }
    return {
        "version": manifest.version,
        "backend": manifest.backend,
        "target": model(manifest.target) | {"architecture": architecture, **totals},
        "stages": manifest.stages,
        "tensor_parallel": shards,
        "drafters": [model(entry) for entry in manifest.drafters],
        "has_chat_template": manifest.text.chat_template is not None,
        "stop_token_ids": manifest.text.stop_token_ids,
    }


def format_description(description: dict[str, Any]) -> str:
    lines = [f"format {description['version']}, {description['backend']} back end, checksums match"]
    drafters = [("drafter", model) for model in description["drafters"]]
    for role, model in [("target", description["target"]), *drafters]:
        lines += [
            f"{role}: {model['name']}",
            "  {family}: {layers} layers, hidden size {hidden_size}, {heads} heads ({kv_heads} "
            "key-value) of size {head_size}".format_map(model["architecture"]),
            "  vocabulary {vocab_size:,}, context {context_length:,}".format_map(
                model["architecture"]
            ),
            f"  {model['types']['weights']} weights: {model['weight_bytes'] / 1e6:,.1f} MB; "
            f"{model['types']['kv']} cache: {model['kv_bytes_per_token'] / 1e3:,.1f} kB a token",
        ]
    if (ranks := description["stages"] * description["tensor_parallel"]) > 1:
        lines.append(f"for {ranks} ranks, in {description['stages']} stages")
    template = "yes" if description["has_chat_template"] else "no"
    lines.append(f"chat template: {template}; stop tokens: {description['stop_token_ids']}")
    return "\n".join(lines)
