"""Writes the best draft logits of each seeded head, by its makers' own code.

    PYTHONPATH=tests python -m support.files.run_head_makers \\
        > tests/runtime/speculation/head_logits.json

It needs an environment of its own, with `speculators` 0.9 and `dflash` 0.1, in which DeepSpec's
`deepspec` and SafeAILab's `eagle` can be imported too. Every answer starts from the whole text.
"""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
from deepspec.modeling.dspark.qwen3.modeling import Qwen3DSparkModel
from deepspec.modeling.eagle3.qwen3.modeling import Qwen3Eagle3Model
from dflash.model import (
    DFlash2DraftModel,
    DFlashDraftModel,
    _raw_input_embeddings,
    extract_context_feature,
)
from eagle.model.cnets import Model
from eagle.model.configs import EConfig
from safetensors.torch import load_file
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.models.dflash2.model_definitions import CandidateSelector
from transformers import DynamicCache

from support import tiny
from support.files import heads


def ids(tokens):
    return torch.tensor([tokens])


def joined(states, layers):
    return torch.cat([states[layer] for layer in layers], dim=-1)


def eagle(folder, target, states, text, path):
    config = EConfig.from_pretrained(folder)
    config.rope_scaling, config.rope_theta = None, heads.CONFIGS["eagle3"]["rope_theta"]
    model = Model(config).eval()
    embedding = {"embed_tokens.weight": target.model.embed_tokens.weight}
    model.load_state_dict(load_file(f"{folder}/model.safetensors") | embedding)
    model.reset()
    hidden, cache, rows = joined(states, (2, heads.LAYERS // 2, heads.LAYERS - 3)), None, []
    for tokens in (text[1:], *([token] for token in path)):
        hidden, cache = model(hidden, ids(tokens), past_key_values=cache, use_cache=True)
        hidden = hidden[:, -1:]
        rows.append(model.lm_head(model.norm(hidden))[0, 0])
    return rows, model.d2t


def deepspec_eagle(folder, target, states, text, path):
    model, cache, rows, start = Qwen3Eagle3Model.from_pretrained(folder), DynamicCache(), [], 0
    hidden = extract_context_feature(states, model.target_layer_ids)
    for tokens in (text[1:], *([token] for token in path)):
        positions = torch.arange(start, start := start + len(tokens))[None]
        hidden = model.extend_draft_cache(hidden, ids(tokens), positions, cache)
        rows.append(model.compute_logits(hidden)[0, 0])
    return rows, None


def load_speculator(folder, target):
    target.save_pretrained(verifier := f"{folder}-verifier")
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.speculators_config.verifier.name_or_path = verifier
    config.transformer_layer_config._attn_implementation = "eager"
    return SpeculatorModel.from_pretrained(folder, config=config).eval()


def speculators_eagle(folder, target, states, text, path):
    """Its training pass unrolls a chain from every position."""
    model, rows, tokens = load_speculator(folder, target), [], ids(text[1:] + path)
    model.lm_head.register_forward_hook(lambda *call: rows.append(call[2][0, len(text) - 2]))
    features = torch.nn.functional.pad(joined(states, model.target_layer_ids), (0, 0, 0, len(path)))
    model(features, tokens, torch.zeros_like(tokens), ttt_steps=len(path) + 1)
    return rows, model.d2t


def speculators_block(folder, target, states, text, path):
    model = load_speculator(folder, target)
    spare = 2 * model.block_size
    tokens, features = ids(text + [0] * spare), joined(states, model.target_layer_ids)
    features = torch.nn.functional.pad(features, (0, 0, 0, spare + 1))
    is_anchor = (torch.arange(tokens.shape[1]) == len(text) - 1)[None].float()
    last, documents = features[..., : heads.HIDDEN], torch.zeros_like(tokens)
    hidden, logits, *_ = model._backbone_forward(
        features, tokens, is_anchor, last, documents, max_anchors=1
    )
    first = 0 if model.config.sample_from_anchor else 1
    rows, hidden = (own[0, first:][: len(path) + 1] for own in (logits, hidden))
    rows = selected(model, rows, hidden, text[-1:] + path)
    if markov := getattr(model, "markov_head", None):
        rows = rows + markov.block_bias(prev_token_ids=ids(text[-1:] + path), hidden_states=None)[0]
    return rows, model.d2t


def dflash(folder, target, states, text, path):
    model = (DFlash2DraftModel if folder.endswith("2") else DFlashDraftModel).from_pretrained(
        folder
    )
    block = ids(text[-1:] + [model.mask_token_id] * (model.block_size - 1))
    scale = model.config.dflash_config.get("input_embedding_scale", 1.0)
    hidden = model(
        position_ids=torch.arange(len(text) - 1 + model.block_size)[None],
        noise_embedding=_raw_input_embeddings(target, block, scale),
        target_hidden=extract_context_feature(states, model.target_layer_ids),
    )
    hidden = hidden[0, 1 : len(path) + 2]
    rows = model.compute_logits(hidden, target.lm_head)
    return selected(model, rows, hidden, text[-1:] + path), None


def selected(model, rows, hidden, before):
    """DFlash 2's scores, by speculators' method. z-lab's gives only a choice, which must agree."""
    if not (selector := getattr(model, "candidate_selector", None)):
        return rows
    parts = {
        name.removesuffix("_codebook.weight"): own for name, own in selector.state_dict().items()
    }
    parts = {f"{n}_codebook" if n.endswith("cessor") else n: own for n, own in parts.items()}
    scorer = CandidateSelector(
        vocab_size=tiny.VOCAB_SIZE, hidden_size=heads.HIDDEN, rank=heads.RANK, top_k=selector.top_k
    )
    scorer.load_state_dict(parts)
    best, tokens = rows.topk(selector.top_k)
    scores = best + scorer.transition_scores(hidden, torch.tensor(before), tokens)
    rows_out = torch.full_like(rows, -torch.inf).scatter(1, tokens, scores)
    if not isinstance(selector, CandidateSelector):
        chosen, *_ = selector.select(hidden[:, None], rows[:, None], torch.tensor(before), 0)
        assert chosen[:, 0].equal(rows_out.argmax(1))
    return rows_out


def deepspec_block(folder, target, states, text, path):
    model = Qwen3DSparkModel.from_pretrained(folder)
    block = ids(text[-1:] + [model.mask_token_id] * (model.block_size - 1))
    hidden = model._forward_backbone(
        position_ids=torch.arange(len(text) - 1 + model.block_size)[None],
        noise_embedding=model.embed_tokens(block),
        target_hidden_states=extract_context_feature(states, model.target_layer_ids),
        is_causal=False,
    )
    step = partial(model.markov_head.apply_step_logits, hidden_states=None)
    logits = model.compute_logits(hidden)[0, : len(path) + 1]
    return step(logits, token_ids=ids(text[-1:] + path)[0]), None


MAKERS = {
    "eagle3": eagle,
    "eagle3 speculators": speculators_eagle,
    "eagle3.1 speculators": speculators_eagle,
    "eagle3 deepspec": deepspec_eagle,
    "dflash": dflash,
    "dflash windowed": dflash,
    "dflash mixed": dflash,
    "dflash2": dflash,
    "dflash2 speculators": speculators_block,
    "dflash speculators": speculators_block,
    "dspark speculators": speculators_block,
    "dspark deepspec": deepspec_block,
}


def best_logits(name, scratch, target, text):
    """The two best of each node: the root, the wrong path, and then the right one."""
    folder, found = heads.save_head(name, scratch / name, target), []
    for root, wrong, right in heads.steps(text):
        states = target(ids(text[:root]), output_hidden_states=True).hidden_states
        for path, first in ((wrong, 0), (right, 1)):
            rows, offsets = MAKERS[name](folder, target, states, text[: root + 1], path)
            for logits, places in (row.topk(2) for row in rows[first:]):
                tokens = places if offsets is None else places + offsets[places]
                found.append([*tokens.tolist(), *(round(x, 4) for x in logits.tolist())])
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), redirect_stdout(sys.stderr):
        model = heads.target_model()
        whole = heads.PROMPT + tiny.greedy(model, heads.PROMPT, 14)
        expected = {name: best_logits(name, Path(scratch), model, whole) for name in heads.CONFIGS}
    lines = [
        f"{json.dumps(name)}:{json.dumps(rows, separators=(',', ':'))}"
        for name, rows in expected.items()
    ]
    print("{" + ",\n".join(lines) + "}")
