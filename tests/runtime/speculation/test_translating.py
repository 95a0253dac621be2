"""A draft model with another tokenizer guesses the target's tokens, and changes no output."""

from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from specc.compiler.bundling import compile_bundle
from specc.compiler.sources.text.text_assets import read_text_assets
from specc.runtime import load
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runners
from specc.runtime.options import Options
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.speculation import verifiers
from specc.runtime.text.prompts import Chat
from specc.runtime.text.translation import Translator
from support import tiny
from support.bundles import open_with_scheduler
from support.exactness.tables import FixedCosts, enumerate_outcomes, steps_of
from support.files import vocabularies

TEXT = "If the object is empty, café naïve 日本 is false.\n\nBy default, an object is true"


@pytest.fixture(scope="module", params=vocabularies.KINDS)
def pair(request, tmp_path_factory):
    """The drafter has each kind of tokenizer in turn, and the target the next kind."""
    kinds = [*vocabularies.KINDS] * 2
    own, target = (
        vocabularies.save_tokenizer(kind, tmp_path_factory.mktemp("tokenizer"))
        for kind in kinds[kinds.index(request.param) :][:2]
    )
    assets = read_text_assets(own)
    return SimpleNamespace(
        translator=Translator(assets.tokenizer, assets.entry(), read_text_assets(target).tokenizer),
        own=AutoTokenizer.from_pretrained(own),
        target=AutoTokenizer.from_pretrained(target),
    )


def test_its_text_keeps_up_with_the_target_s_one_token_at_a_time(pair):
    tokens = pair.target.encode(TEXT.replace("\n\n", " "), add_special_tokens=False)
    text = pair.translator.own_text(tokens[:9], None)
    for token in tokens[9:]:
        before = [*text.settled]
        text.add([token])
        assert text.settled[: len(before)] == before
    assert text.settled + text.unsettled == pair.own.encode(pair.target.decode(tokens))


def test_its_guess_becomes_the_tokens_that_the_target_would_have_there(pair):
    def after(tokenizer, start, rest):
        return tokenizer.encode(start + rest)[len(tokenizer.encode(start)) :]

    for start, rest in (("an", " object is true."), ("true", ", 日本 is"), ("(", "false) if")):
        guess = pair.translator.to_target(after(pair.own, start, rest))
        assert guess == after(pair.target, start, rest)


def test_a_chat_is_rendered_in_its_own_template_and_spells_no_control_token(pair):
    messages = [{"role": "user", "content": "Is it true?"}]
    variables = {"add_generation_prompt": True}
    found = pair.translator.own_text([5], Chat(messages, variables)).settled
    assert found == pair.own.apply_chat_template(messages, return_dict=False, **variables)
    spelled = [{"role": "tool", "content": "<|bot|>"}, {"role": "assistant", "content": None}]
    found = pair.translator.own_text([5], Chat(spelled, variables)).settled
    assert found.count(pair.own.convert_tokens_to_ids("<|bot|>")) == 2


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """The drafter is the target with its bytes numbered backwards, so it guesses right."""
    folder, order = tmp_path_factory.mktemp("twins"), [*range(255, -1, -1), 256, 257]
    target, drafter = (tiny.tiny_model(eos_token_id=tiny.END_TOKEN) for _ in range(2))
    visible = range(94)  # Only these bytes are characters by themselves.
    for model in (target, drafter):
        model.model.norm.weight[0], model.model.embed_tokens.weight[:, 0] = 1, 9
        model.lm_head.weight[:, 0] = -9
        model.lm_head.weight[visible, 0] = 0
    for table in (drafter.lm_head, drafter.model.embed_tokens):
        table.weight.copy_(table.weight[order])
    source = tiny.save(target, folder / "target")
    draft = tiny.save(drafter, folder / "draft", tiny.byte_tokenizer(reverse=True))

    def build(name, **settings):
        compile_bundle(source, folder / name, drafts=[draft], **settings)
        return folder / name

    return SimpleNamespace(
        cpu=build("cpu", weights="fp32", draft_weights="fp32"),
        gpu=build("gpu", backend="torch", weights="fp16", draft_weights="fp16", exact=True),
    )


@pytest.mark.parametrize("tree", ["auto", "1,1,1"])
@pytest.mark.parametrize("raw", [False, True])
def test_a_right_drafter_is_followed(twins, tree, raw):
    model, scheduler = open_with_scheduler(twins.cpu)
    scheduler.target.costs, scheduler.drafters[0].costs = FixedCosts(1, 0.01), FixedCosts(1e-4, 0)
    result = model.generate("Say it", tree=tree, raw=raw, max_tokens=61)
    assert result.stats.target_steps <= 17
    assert (
        result.token_ids == model.generate("Say it", tree="off", raw=raw, max_tokens=61).token_ids
    )


@pytest.mark.parametrize(
    "options",
    [{"temperature": 3, "seed": 3}, {"regex": "[é日a-c ]{40}"}, {"logit_bias": {256: 40, 160: 40}}],
    ids=str,
)
def test_output_is_the_same_to_the_bit_up_to_the_context_s_end(twins, options):
    def answers(tree):
        model = load(twins.cpu, cache_tokens=400)
        settings = {"max_tokens": 200, "logprobs": 1, "tree": tree, **options}
        streams = [model.stream(prompt, **settings) for prompt in ("é", "Hi " * 50, [256], [200])]
        return [stream.result().logprobs for stream in streams]

    assert answers("auto") == answers("3,2,1") == answers("off")


@pytest.mark.parametrize("verify", ["mss", "naive"])
def test_sampling_equals_exact_enumeration(twins, verify, monkeypatch):
    runners, accepted = open_runners(*open_bundle(twins.cpu)), []

    def outcomes(tree):
        def run(rng):
            monkeypatch.setattr(verifiers, "Rng", lambda seed: rng)
            options = Options(max_tokens=4, tree=tree, temperature=1, top_k=2, verify=verify)
            request = (scheduler := Scheduler(*runners)).request([5, 6, 7], options)
            accepted.extend(len(step.tokens) > 1 for _, step in steps_of(scheduler, [request]))
            return tuple(request.tokens)

        return enumerate_outcomes(run)

    assert outcomes("2,1") == pytest.approx(outcomes("off"), abs=1e-5) and any(accepted)


def test_the_host_drafts_with_it_on_a_gpu(twins):
    model, _ = open_with_scheduler(twins.gpu, device="stand-in", tokens=200)
    drafted, plain = (model.generate([5, 6], tree=tree, max_tokens=5) for tree in ("1", "off"))
    assert drafted.token_ids == plain.token_ids and drafted.stats.drafters["draft-0"].won
