"""A checkpoint's files are those that its index names, on the disk and on the hub."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from specc.compiler.sources import hub
from specc.compiler.sources.opening import open_source, own_drafters
from specc.runtime import SpeccError
from specc.runtime.store.recipe import SHARD_INDEX, Recipe
from support import tiny
from support.files.hub import serve_hub
from support.sources import assert_logits

NAME, WHOLE = "org/model", "model.safetensors"
QWENS = "model.safetensors-00001-of-00001.safetensors"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.fixture
def downloaded(folder, tmp_path, monkeypatch):
    """Serves the folder as NAME. downloaded() gives the weights that have been fetched."""
    with serve_hub(folder, tmp_path / "downloads", monkeypatch) as served:
        served.branches["main"] = commit = "a" * 40
        snapshot = tmp_path / "downloads/models--org--model/snapshots" / commit
        yield lambda: {
            path.relative_to(snapshot).as_posix()
            for path in snapshot.rglob("*")
            if path.is_file() and path.suffix != ".json"
        }


def shard(folder, names, change=lambda tensors: tensors):
    tensors = change(load_file(folder / WHOLE))
    index = {tensor: names[n % len(names)] for n, tensor in enumerate(tensors)}
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        save_file({key: t for key, t in tensors.items() if index[key] == name}, folder / "new")
        (folder / "new").replace(folder / name)
    if WHOLE not in names:
        (folder / WHOLE).unlink()
    (folder / SHARD_INDEX).write_text(json.dumps({"weight_map": index}))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "names", [[QWENS], ["part [1].st", "more/part 2.st"], [WHOLE, "extra.safetensors"]], ids=str
)
def test_the_files_that_the_index_names_are_fetched_and_no_others(folder, downloaded, names):
    shutil.copyfile(folder / WHOLE, folder / "consolidated.safetensors")
    shard(folder, names)
    source = open_source(NAME)
    assert not downloaded()
    size = sum((folder / name).stat().st_size for name in names)
    assert hub.weights_to_fetch(NAME, source.folder) == size
    assert_logits(NAME, tiny.tiny_model())
    assert downloaded() == {*names}
    assert hub.weights_to_fetch(NAME, source.folder) == 0


def test_fetched_shards_open_without_the_hub(folder, downloaded, monkeypatch):
    shard(folder, [QWENS])
    open_source(NAME).open_weights()
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    assert_logits(NAME, tiny.tiny_model())


def test_a_whole_file_wins_over_an_index_that_was_left_behind(folder, downloaded):
    (folder / SHARD_INDEX).write_text(json.dumps({"weight_map": {"old": "gone.safetensors"}}))
    assert_logits(NAME, tiny.tiny_model())
    assert downloaded() == {WHOLE}


def without(part):
    return lambda tensors: {name: t for name, t in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (without("layers.1.mlp"), {}, "no floating-point tensor layers.1.mlp"),
        (without("lm_head"), {}, "no floating-point tensor lm_head.weight"),
        (dict, {"num_hidden_layers": 1}, "holds model.layers.1.*, which its config does not use"),
        (lambda w: w | {"norm.weight": torch.ones(48)}, {}, "norm.weight twice"),
        (
            lambda w: {n.replace("up_proj.weight", "up_proj.qweight"): t for n, t in w.items()},
            {},
            "up_proj.weight, though it holds model.layers.0.mlp.up_proj.qweight",
        ),
        (
            lambda w: w | {"model.layers.0.mlp.up_proj.pre_quant_scale": torch.ones(48)},
            {"quantization_config": {"quant_method": "fp8"}},
            "holds .*pre_quant_scale",
        ),
        (dict, {"quantization_config": {"quant_method": "hqq"}}, "quant_method='hqq'"),
    ],
)
def test_the_small_files_refuse_a_model_before_its_download(
    folder, downloaded, change, config, message
):
    shard(folder, [QWENS], change)
    edit_config(folder, **config)
    with pytest.raises(SpeccError, match=message):
        open_source(NAME)
    assert not downloaded()


def test_so_does_a_shard_that_the_hub_lacks(folder, downloaded):
    shard(folder, ["a.safetensors", "b.safetensors"])
    (folder / "b.safetensors").unlink()
    with pytest.raises(SpeccError, match=r"names b\.safetensors, which the hub does not hold"):
        open_source(NAME)
    assert not downloaded()


def test_so_does_an_adapter_that_is_a_pickle(folder, downloaded, tmp_path):
    peft.LoraConfig().save_pretrained(tmp_path / "adapter")
    with pytest.raises(SpeccError, match="never unpickles"):
        open_source(NAME, adapter=str(tmp_path / "adapter"))
    assert not downloaded()


def test_an_adapter_on_the_hub_is_fetched_without_the_model_beside_it(
    folder, downloaded, checkpoint
):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(tiny.tiny_model(), config)
    tuned.save_pretrained(folder)
    assert_logits(checkpoint, tuned, adapter=NAME)
    assert downloaded() == {"adapter_model.safetensors"}


def test_the_index_admits_all_that_the_weights_do(folder, downloaded):
    """Stacked experts, a tied head, an MTP head, images, quantised matrices and their biases."""
    model = tiny.family_model("qwen3_5_moe_text")
    tiny.save(model, folder, save_original_format=False)
    matrix = "model.layers.1.self_attn.o_proj"
    extras = {f"{matrix}.{part}": torch.ones(()) for part in ("weight_scale", "activation_scale")}
    extras |= {name: torch.zeros(48) for name in (f"{matrix}.bias", "mtp.norm.weight", "visual.x")}
    shard(folder, [QWENS], lambda tensors: tensors | extras)
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    assert own_drafters(assert_logits(NAME, model))


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors", r"C:\a", 3])
def test_an_index_cannot_lead_out_of_its_folder(folder, name):
    (folder / SHARD_INDEX).write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(SpeccError, match=r"outside that folder|does not name files"):
        open_source(str(folder)).open_weights()


def test_a_folders_fingerprint_covers_shards_of_any_name(folder):
    shard(folder, names := [QWENS, "more/part.st"])
    recipe = Recipe(source=str(folder))
    seen = {recipe.fingerprint()}
    (folder / "notes.st").touch()
    assert recipe.fingerprint() in seen
    for name in names:
        (folder / name).write_bytes(b"")
        seen.add(recipe.fingerprint())
    (folder / SHARD_INDEX).write_text("[")
    assert len(seen | {recipe.fingerprint()}) == 4
