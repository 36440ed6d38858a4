"""Rows with pictures, on tiny random models, against transformers' processors and models."""

import base64
import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import kit
import kit_agents
import kit_recipes
import numpy as np
import peft
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from kit_images import FAMILIES, image_processor
from PIL import Image
from safetensors.torch import load_file

import data
import grad
import optim
import pack
import safeio
import sample
import train
from puretune import decoding, feeds, hf, options, prepare, rollout, verifying
from puretune.capacity.counting import LiveBytes
from puretune.capacity.estimator import Estimator, Held
from puretune.images.processing import Processor
from puretune.job import planning
from puretune.template import decode
from safeio import UserError

every_family = pytest.mark.parametrize("family", FAMILIES)
SIZES = {"a.png": (20, 12), "b.png": (20, 12), "tall.png": (9, 30)}


@pytest.fixture(autouse=True)
def _pictures(_own_folders):
    Path("pictures").mkdir()
    for seed, name in enumerate(SIZES):
        draw(name, seed)


def draw(name, seed):
    width, height = SIZES[name]
    pixels = np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(f"pictures/{name}")


def turn(role, *pieces):
    parts = [{"type": "image", "image": x} if x in SIZES else {"type": "text", "text": x} for x in pieces]
    return {"role": role, "content": parts}


CHATS = [
    [turn("user", "a.png", "why"), turn("assistant", "red cat")],
    [turn("user", "b.png", "why"), turn("assistant", "red cat")],
    [turn("user", "a.png", "the dog"), turn("assistant", "sleeps")],
    [turn("user", "the", "tall.png", "a", "a.png"), turn("assistant", "blue")],
    [turn("user", "why"), turn("assistant", "seven")],
]
TWO_TURNS = [*CHATS[0], turn("user", "tall.png", "a cat"), turn("assistant", "runs")]


def flags_for(source, rows, *more):
    file = rows if isinstance(rows, str) else kit.write_rows("rows.jsonl", rows)
    flags = ["--model.source", source, "--data.train", file, "--data.image-folder", "pictures", "--out", "run"]
    return [str(flag) for flag in [*flags, "--batch-size", 5, "--optim.lr", 1e-2, "--log.no-tensorboard", *more]]


def planned(source, rows, *more, reading=None):
    made = planning.plan(train.parse(flags_for(source, rows, *more)), encode=reading)
    return made, data.batch_at(made.sets["train"], 100, None, 1)


def weights_of(made):
    return hf.load_weights(made.net, made.net.shapes, made.world, torch.float32)


def their_inputs(family, folder, messages, prompt=False):
    class Theirs(getattr(transformers, FAMILIES[family][1])):
        def check_argument_for_proper_class(self, *_):  # Qwen's insists on one for videos, which needs torchvision
            pass

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    images = type(image_processor(family)).from_pretrained(folder)
    processor = Theirs(images, tokenizer, **({} if "qwen" in family else {"image_seq_len": 4}))
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    shown = [Image.open(f"pictures/{x['image']}") for message in messages for x in message["content"] if "image" in x]
    return processor(text=text, images=shown or None, add_special_tokens=False, return_tensors="pt")


def assert_close(got, expected, what=""):
    assert (got - expected).norm() <= 1e-4 * expected.norm() + 1e-5, what


@every_family
def test_ids_loss_and_gradient_equal_transformers_however_rows_are_packed(family, seeing):
    chats = CHATS if family.startswith("qwen3_5") else [*CHATS, TWO_TURNS]  # its template rewrites earlier turns
    (made, rows), theirs, expected = planned(seeing(family), chats), kit.reference(seeing(family)), 0
    for row, messages in zip(rows, chats, strict=True):
        [(ids, trained)], inputs = row.sequences, their_inputs(family, seeing(family), messages)
        assert ids.tolist() == inputs["input_ids"][0].tolist()
        predicted = theirs(**inputs, use_cache=False).logits[0, :-1][torch.tensor(trained[1:])]
        expected += torch.nn.functional.cross_entropy(predicted, torch.tensor(ids[trained]).long(), reduction="sum")
    expected.backward()

    everything = planned(seeing(family), chats, "--model.train-tower")[0].trained
    assert set(everything) == dict(theirs.named_parameters()).keys()
    assert set(everything) - set(made.trained) == {x for x in everything if "vis" in x or "connector" in x}
    together, apart, params = [pack.pack(rows)], [pack.pack([row]) for row in rows], weights_of(made)
    cases = [(together, made.trained, False), (together, everything, True), (apart, everything, False)]
    for batches, trained, remat in cases:
        sums, _, grads = grad.value_and_grad(made.net.stages, params, trained, batches, remat=remat)
        assert_close(sums["loss"], expected)
        for name in trained:
            assert_close(grads[name] / sums["count"], theirs.get_parameter(name).grad / sums["count"], name)


@every_family
def test_greedy_replies_equal_transformers(family, seeing):
    (made, rows), theirs = planned(seeing(family), CHATS, reading=prepare.PROMPTS), kit.reference(seeing(family))
    prompts, pictures = [feeds.prompt_ids(row) for row in rows], [row.pictures for row in rows]
    greedy = decoding.SampleConfig(6, temperature=0)
    replies = decoding.sample(made.net, weights_of(made), prompts, [[0]] * 5, [], greedy, pictures=pictures)
    for messages, reply in zip(CHATS, replies, strict=True):
        inputs = their_inputs(family, seeing(family), messages[:1], prompt=True)
        theirs.model.rope_deltas = None
        said = theirs.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=None)
        assert reply.ids == said[0, -6:].tolist()
    assert prompts[0] == prompts[1] and replies[0].ids != replies[1].ids


@every_family
@pytest.mark.parametrize("more", [["--lora.rank", 2], ["--model.train-tower"]], ids=["lora", "tower"])
def test_the_export_is_whole_and_has_the_loss_that_validation_saw(family, more, seeing):
    kit.write_rows("val.jsonl", CHATS[3:4])
    kit.run(*flags_for(seeing(family), CHATS, *more, "--data.val", "val.jsonl"))
    before, after = load_file(seeing(family) / "model.safetensors"), kit.weights("run")
    tower = [name for name in before if "vis" in name or "connector" in name]
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in tower) == ("--lora.rank" in more)

    [(ids, trained)] = planned(seeing(family), "val.jsonl")[1][0].sequences
    loaded = [kit.reference("run/export")]
    if "--lora.rank" in more:
        loaded.append(peft.PeftModel.from_pretrained(kit.reference(seeing(family)), "run/adapter"))
    for theirs in loaded:
        logits = theirs(**their_inputs(family, "run/export", CHATS[3])).logits[0, :-1][torch.tensor(trained[1:])]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[trained]).long())
        assert loss.item() == pytest.approx(kit.curve("run", "val/loss")[1], rel=1e-4)


def test_one_picture_is_computed_once_and_two_never_share(seeing):
    shutil.copy("pictures/a.png", "pictures/copy.png")
    copy = {"image": "copy.png", "question": "why", "answer": "red cat"}
    _, (first, other, same, again) = planned(seeing(), [*CHATS[:3], copy])
    count = first.pictures[0].count
    for rows, distinct in [([first, same], 1), ([first, again], 1), ([first, other], 2)]:
        batch = pack.pack(rows)
        assert len(batch["pictures"]) == distinct and len(batch["picture_places"]) == distinct * count
    dealt = [batch for rank in (0, 1) for batch in pack.deal([first, other, same, other], 1000, rank, ranks=2)]
    assert [len(batch["pictures"]) for batch in dealt] == [1, 1]
    seeds = [rollout.seeds(0, 1, "train", [row._replace(line=1)]) for row in (first, again, other)]
    assert seeds[0] == seeds[1] != seeds[2]


def test_only_a_frozen_tower_remembers_its_pictures(seeing, monkeypatch):
    seen, pixels = [], Processor.pixels
    monkeypatch.setattr(Processor, "pixels", lambda self, picture: seen.append(picture) or pixels(self, picture))
    kit.run(*flags_for(seeing(), CHATS[:3], "--epochs", 2, "--remat", "--micro-tokens", 10))
    assert len(seen) == 2
    more = ["--epochs", 2, "--model.train-tower", "--out", "trained", "--data.val", "rows.jsonl"]
    kit.run(*flags_for(seeing(), CHATS[:3], *more))
    assert len(seen) == 2 + 2 * 4  # in each step and each validation


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
def test_the_memory_estimate_has_the_activations_of_a_towers_trained_part(family, seeing):
    def counted_and_used(*more):
        job, rows = planned(seeing(family), [{"messages": CHATS[3]}], "--batch-size", 1, *more)
        params, batch = weights_of(job), pack.pack(rows)
        with LiveBytes() as used:
            grad.value_and_grad(job.net.stages, params, job.trained, [batch])
        return Estimator(job, optim.adamw(job.config.optim), Held())(job).step, used.peak

    frozen = counted_and_used()
    counted, used = np.subtract(counted_and_used("--model.train-tower"), frozen)
    assert 0 < used <= counted < 4 * used  # in so shallow a tower, what follows the blocks is overcounted
    if family == "idefics3":
        projection, _ = counted_and_used("--model.train-tower", "--model.freeze", "model.vision_model.*")
        assert 0 < projection - frozen[0] < counted / 2


def test_every_spelling_of_a_row_gives_the_same_tokens_and_picture(seeing):
    content = Path("pictures/a.png").read_bytes()
    url = "data:image/png;base64," + base64.b64encode(content).decode()
    reply, why = {"role": "assistant", "content": "red cat"}, {"type": "text", "text": "why"}
    llava = [{"from": "human", "value": "<image>\nwhy"}, {"from": "gpt", "value": "red cat"}]
    rows = [
        CHATS[0],
        {"image": "a.png", "conversations": llava},
        {"images": ["a.png"], "messages": [{"role": "user", "content": [{"type": "image"}, why]}, reply]},
        {"images": [url], "messages": [{"role": "user", "content": "why"}, reply]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, why]}, reply]},
    ]
    encoded = url.partition(",")[2]
    anthropics = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}
    rows += [
        [{"role": "user", "content": [anthropics, why]}, reply],
        [{"role": "user", "content": [{"image": {"format": "png", "source": {"bytes": encoded}}}, why]}, reply],
        [{"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": encoded}}, why]}, reply],
    ]
    table = pyarrow.Table.from_pylist([{"image": {"bytes": content, "path": "gone.png"}, "conversations": llava}])
    pyarrow.parquet.write_table(table, "rows.parquet")
    Path("rows.csv").write_text("image,question,answer\na.png,why,red cat\n")
    read = [row for given in (rows, "rows.parquet", "rows.csv") for row in planned(seeing(), given)[1]]
    assert len(read) == 10 and len(read[0].pictures) == 1
    assert (
        len({(row.sequences[0].ids.tobytes(), row.sequences[0].trained.tobytes(), row.pictures) for row in read}) == 1
    )
    assert all(len(row.record) < 300 for row in read)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "gone.png"}, "gone.png: there is no such file"),
        ({"image": "text.png"}, "text.png: it is none of PNG"),
        ({"image": "half.png"}, "half.png: .*truncated"),
        ({"image": "huge.png"}, "huge.png: 9000 x 9000 is over the limit"),
        ({"image": "https://example.invalid/a.png"}, "is not fetched"),
        ({"image": "../rows.jsonl"}, "outside --data.image-folder"),
        ({"image": "data:image/png;base64,A"}, "the image inside the row"),
        ({"image": 7}, "should be a path"),
        ({"images": ["a.png", "b.png"], "question": "<image>why"}, r"2 picture\(s\), but 1 mark"),
        ({"image": "a.png", "answer": "<image>"}, "has to stand in the prompt"),
        ({"question": [{"type": "image"}]}, "an image part, but no picture"),
        ({"image": "a.png", "video": "a.mp4"}, "video"),
    ],
)
def test_a_bad_picture_names_its_row(row, cause, seeing):
    Path("pictures/text.png").write_text("not a picture")
    Path("pictures/half.png").write_bytes(Path("pictures/a.png").read_bytes()[:300])
    if "huge" in cause:
        Image.new("1", (9000, 9000)).save("pictures/huge.png")
    with pytest.raises(UserError, match=f"rows.jsonl:2: .*{cause}"):
        planned(seeing(), [CHATS[0], {"question": "why", "answer": "red"} | row])


def test_what_is_not_used_is_reported(seeing, capsys):
    part = {"type": "image", "image": "a.png", "max_pixels": 9}
    records = [{"question": [part], "answer": "red", "file_name": "a.png"}, {"question": "<image>why", "answer": "red"}]
    with pytest.raises(UserError, match=r"rows.jsonl:2: .*no picture.*--data.allow-hidden"):
        planned(seeing("qwen3_vl"), records)
    planned(seeing("qwen3_vl"), records, "--data.allow-hidden")
    warnings = capsys.readouterr().err
    assert "part key 'max_pixels'" in warnings and "have the mark <image> but no picture" in warnings


def test_a_row_is_never_cut_inside_a_picture(seeing):
    [whole] = planned(seeing("qwen3_vl"), [TWO_TURNS])[1]
    places = np.flatnonzero(whole.sequences[0].ids == whole.pictures[0].token)
    second = places[whole.pictures[0].count]
    made, [row] = planned(seeing("qwen3_vl"), [TWO_TURNS], "--data.max-len", second + 2)
    assert len(row.sequences[0].ids) == second and made.deal([row])[0]["pictures"] == [whole.pictures[0]]
    with pytest.raises(UserError, match="no row is left"):
        planned(seeing("qwen3_vl"), [TWO_TURNS], "--data.max-len", places[2])


def test_the_cache_and_the_runs_identity_follow_the_pictures_content(seeing):
    first, again = planned(seeing(), CHATS)[0], planned(seeing(), CHATS)[0]
    shutil.copytree("pictures", "moved")
    moved = planned(seeing(), CHATS, "--data.image-folder", "moved")[0]
    draw("b.png", seed=9)
    changed = planned(seeing(), CHATS)[0]
    assert [made.sets["train"].cached for made in (first, again, changed)] == [False, True, False]
    assert first.identity == again.identity == moved.identity != changed.identity
    with pytest.raises(UserError, match=r"b\.png has changed since the run began"):
        grad.value(first.net.stages, weights_of(first), first.deal(first.rows_at(1)))


@pytest.mark.parametrize(
    ("family", "flag"), [("idefics3", ["--data.no-image-tiles"]), ("qwen3_vl", ["--data.image-pixels", 100])]
)
def test_smaller_pictures_stay_so_in_the_export_and_in_sample_py(family, flag, seeing, capsys):
    more = [*flag, "--data.val", "rows.jsonl", "--val.generate", 1, "--val.max-new-tokens", 5]
    kit.run(*flags_for(seeing(family), CHATS[:1], *more))
    inputs = their_inputs(family, "run/export", CHATS[0])
    assert kit.lines("run/preview.jsonl")[0]["tokens"] == inputs["input_ids"][0].tolist()
    assert inputs["input_ids"].numel() < their_inputs(family, seeing(family), CHATS[0])["input_ids"].numel()
    [shown] = [row for row in kit.lines("run/conversations.jsonl") if "reply" in row]
    capsys.readouterr()
    sample.run("run/checkpoints/step_1", "why", max_new_tokens=5, image=("pictures/a.png",))
    safeio.say(shown["reply"])
    lines = capsys.readouterr().out
    assert shown["prompt"] == "<image>why" and lines[: len(lines) // 2] == lines[len(lines) // 2 :]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_verify_py_compares_rows_with_pictures(family, seeing, monkeypatch):
    rows = [TWO_TURNS, CHATS[4], {"image": "b.png", "question": "why", "answer": "red"}]
    config = train.parse(flags_for(seeing(family), rows, "--lora.rank", 2, "--model.train-tower"))
    assert [check.difference <= check.limit for check in verifying.compare(config)] == [True, True, True]
    monkeypatch.setattr("puretune.images.tower._embed", lambda text, p, features, batch: text.fn(p, None, batch))
    assert [check.difference <= check.limit for check in verifying.compare(config)] == [True, False, False]


def run_recipe(name, source, rows, *more):
    recipe = importlib.import_module(f"recipes.{name}")
    recipe.run(options.parse(recipe.Config, flags_for(source, rows, "--out", name, *more)))
    return next(line for line in kit.lines(f"{name}/metrics.jsonl") if "train/loss" in line)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_the_recipes_see_each_rows_own_picture(family, seeing):
    pairs = [{"image": name, "prompt": "why", "chosen": "red cat", "rejected": "a dog"} for name in ("a.png", "b.png")]
    assert run_recipe("dpo", seeing(family), pairs)["train/loss"] == pytest.approx(np.log(2), rel=1e-4)
    assert run_recipe("reward", seeing(family), pairs)["train/grad_norm"] > 0

    Path("scoring.py").write_text("def spread(reply, row):\n    return sum((reply + row['image']).encode()) % 7\n")
    more = ["--grpo.reward", "scoring.py:spread", "--sample.max-new-tokens", 4, "--grpo.beta", 0.1, "--lora.rank", 2]
    metrics = run_recipe("grpo", seeing(family), pairs, *more, "--sample.top-k", 1, "--grpo.group-size", 2)
    made, rows = planned(seeing(family), CHATS[:2])
    for row, name in zip(rows, ("a.png", "b.png"), strict=True):
        greedy, prompt = decoding.SampleConfig(4, temperature=0), feeds.prompt_ids(row)
        [reply] = decoding.sample(made.net, weights_of(made), [prompt], [[0]], [], greedy, pictures=[row.pictures])
        shown = [entry["reply"] for entry in kit.lines("grpo/conversations.jsonl") if entry["line"] == row.line]
        assert shown == [decode(made.tokenizer, reply.ids)] * 2, name
    assert metrics["train/kl"] == pytest.approx(0, abs=1e-6)
    shutil.rmtree("grpo")
    assert run_recipe("grpo", seeing(family), pairs, *more)["train/grad_norm"] > 0


def test_what_cannot_see_pictures_refuses_them(seeing, models):
    with pytest.raises(UserError, match=r"rows.jsonl:1: a text model cannot take"):
        planned(models(), CHATS)
    with pytest.raises(UserError, match="needs rows with pictures"):
        planned(seeing(), CHATS[4:], "--model.train-tower")
    smaller = Path(shutil.copytree(seeing(), "smaller"))
    settings = json.loads((smaller / "preprocessor_config.json").read_text()) | {"do_image_splitting": False}
    (smaller / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="give a picture different tokens"):
        run_recipe("distill", seeing(), CHATS, "--distill.teacher", smaller)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_teacher_an_environment_and_a_reward_model_see_the_pictures(family, seeing, monkeypatch):
    few = ["--sample.max-new-tokens", 3]
    same = run_recipe("distill", seeing(family), CHATS, "--distill.teacher", seeing(family), *few)
    assert same["train/loss"] == pytest.approx(0, abs=1e-5)  # a teacher that did not see them would disagree

    pairs = [{"image": name, "prompt": "why", "chosen": "red", "rejected": "a dog"} for name in ("a.png", "b.png")]
    run_recipe("reward", seeing(family), pairs)
    Path("own.py").write_text("def again(messages, row):\n    return [{'role': 'user', 'content': 'the dog'}]\n")
    contexts = []

    def says_red(net, params, prompts, *others):
        contexts.append(prompts)
        return [decoding.Reply([*kit.make_tokenizer()("red").input_ids, 2], [0.0], True) for _ in prompts]

    monkeypatch.setattr(decoding, "sample", says_red)
    episodes = ["--grpo.env", "own.py:again", "--grpo.max-turns", 2, "--grpo.group-size", 2, "--data.no-shuffle"]
    run_recipe("grpo", seeing(family), pairs, "--grpo.reward", "reward/export", *episodes)
    turns = [turn("user", "a.png", "why"), turn("assistant", "red"), turn("user", "the dog")]
    assert contexts[1][0] == their_inputs(family, seeing(family), turns, prompt=True)["input_ids"][0].tolist()
    first, second, third, _ = (row["reward"] for row in kit.lines("grpo/conversations.jsonl"))
    assert first == pytest.approx(second) and abs(first - third) > 1e-4


@pytest.mark.slow
def test_text_needs_no_transformers_and_pictures_name_the_extra(seeing):
    text = flags_for(seeing(), str(kit.write_rows("text.jsonl", 2)))
    code = f"""
import sys
sys.path.insert(0, {str(kit.ROOT)!r})
sys.modules["transformers"] = None
import train
train.train(train.parse({text!r}))
sys.argv[1:] = {flags_for(seeing(), CHATS, "--out", "other")!r}
train.main()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert kit.weights("run") and done.returncode == 2 and "pip install 'transformers>=5.27' pillow" in done.stderr


@pytest.mark.slow
def test_sharding_changes_nothing_even_where_a_rank_has_no_picture(seeing):
    more = ["--model.train-tower", "--epochs", 2, "--data.val", "rows.jsonl", "--val.generate", 2]
    flags = flags_for(seeing("qwen3_vl"), CHATS[3:], *more, "--val.max-new-tokens", 3)
    kit.cli(*flags, "--shard", "--out", "two", ranks=2)
    kit.run(*flags)
    for metric in ("train/loss", "train/grad_norm", "val/loss"):
        assert kit.curve("two", metric) == pytest.approx(kit.curve("run", metric), rel=1e-3)


def test_qwen2_5_vl_as_it_is_published(seeing):
    """Its text's settings are at the top of config.json, and its RoPE has an older name."""
    folder = Path(shutil.copytree(seeing("qwen2_5_vl"), "flat"))
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    del text["rope_parameters"]
    older = {"rope_theta": 70.0, "rope_scaling": {"type": "mrope", "mrope_section": [3, 2, 1]}}
    (folder / "config.json").write_text(json.dumps(text | config | older))
    kit.run(*flags_for(folder, CHATS))
    kit.run(*flags_for(seeing("qwen2_5_vl"), CHATS, "--out", "nested"))
    kit.assert_identical("run", "nested")
    inputs = their_inputs("qwen2_5_vl", folder, CHATS[0])
    assert_close(kit.reference("run/export")(**inputs).logits, kit.reference("nested/export")(**inputs).logits)
    assert "visual.merger.ln_q.weight" in kit.weights("run")


def test_sixteen_bits_of_grey_are_read_as_their_high_byte(seeing):
    deep = np.random.RandomState(0).randint(300, 2**16, (12, 20)).astype(np.uint16)
    losses = []
    for pixels in (deep, (deep >> 8).astype(np.uint8), np.full_like(deep, 255, np.uint8)):
        Image.fromarray(pixels).save("pictures/a.png")
        kit.run(*flags_for(seeing(), [{"messages": CHATS[0]}], "--out", f"run{len(losses)}"))
        losses.append(kit.curve(f"run{len(losses)}")[1])
    assert losses[0] == losses[1] != losses[2]


def test_the_forms_in_which_other_trainers_name_a_picture(seeing):
    marked = [{"role": "user", "content": "<image>why"}, {"role": "assistant", "content": "red cat"}]
    parts = [{"type": "image_url", "value": "a.png"}, {"type": "text", "value": "why"}]
    rows = [{"messages": CHATS[0]}, {"messages": [{"role": "user", "content": parts}, marked[1]]}]
    rows += [{"messages": marked, "images": [{"image": name}]} for name in ("a.png", "file://a.png")]
    first, *others = planned(seeing(), rows)[1]
    for row in others:
        assert row.pictures == first.pictures and np.array_equal(row.sequences[0].ids, first.sequences[0].ids)


def test_a_pictures_bytes_win_over_the_name_that_it_once_had(seeing):
    picture = {"bytes": Path("pictures/tall.png").read_bytes(), "path": "old.png"}
    row = {"question": "why", "chosen": "a", "rejected": "b", "image": picture, "image_path": "gone/old.png"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "rows.parquet")
    [[found]] = [row.pictures for row in planned(seeing(), "rows.parquet", reading=prepare.PAIRS)[1]]
    assert (found.width, found.height) == SIZES["tall.png"]


@pytest.mark.parametrize("column", ["decoded_image", "figure", "diagram_file"])
def test_no_picture_of_a_prompt_goes_unseen(column, seeing):
    value = "a.png" if column.endswith("file") else {"bytes": Path("pictures/a.png").read_bytes(), "path": None}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": "why", column: value}]), "rows.parquet")
    if column == "decoded_image":
        assert planned(seeing(), "rows.parquet", reading=prepare.PROMPTS)[1][0].pictures
    else:
        with pytest.raises(UserError, match=f"a picture.* in the column {column!r}.*--data.allow-hidden"):
            planned(seeing(), "rows.parquet", reading=prepare.PROMPTS)


SEEING = """
import shutil
from PIL import Image
def look(name: str) -> list:
    '''Look.

    Args:
        name: It.
    '''
    return [{"type": "image", "image": Image.open(f"pictures/{name}")}, {"type": "text", "text": "there"}]
def show(messages, row):
    shutil.copy(f"pictures/{['tall', 'b'][len(messages) > 2]}.png", "pictures/screen.png")
    return [{"role": "user", "content": [{"type": "image", "image": "screen.png"}, {"type": "text", "text": "there"}]}]
def reward(completions): return [len(turns[0]["content"]) for turns in completions]
"""


@pytest.mark.parametrize(("how", "first"), [("tools", []), ("tools", ["a.png"]), ("env", []), ("env", ["a.png"])])
def test_the_model_sees_the_pictures_of_a_tool_or_a_turn(how, first, seeing, monkeypatch):
    """After two turns with a picture each, the sampler's next token is transformers', and the episode trains."""
    source, ours, sampler = seeing("qwen3_vl"), [], decoding.sample
    kit_agents.write(SEEING)
    calls = [kit_agents.call("look", name=name) for name in ("tall.png", "b.png")]
    said = [calls, ["a\n" + calls[0], calls[1]]] if how == "tools" else [["a", "cat"], ["a dog", "cat"]]
    kit_agents.script(monkeypatch, *said, source=source)
    scripted, asked = decoding.sample, []

    def both(net, params, prompts, seeds, stops, config, *others):
        greedy = sampler(net, params, prompts, seeds, stops, decoding.SampleConfig(1, 0), *others)
        asked.append((prompts[0], greedy[0].ids[0]))
        return scripted(net, params, prompts, seeds, stops)

    def watch(event):
        ours.extend([event.metrics["train/grad_norm"]] if event.name == "post_training_step" else [])

    monkeypatch.setattr(decoding, "sample", both)
    long = Path(shutil.copytree(source, "long"))
    config = json.loads((long / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 2048
    (long / "config.json").write_text(json.dumps(config))
    flags = flags_for(long, [{"prompt": [turn("user", *first, "why")]}], "--grpo.group-size", 2, "--grpo.max-turns", 3)
    flags += [f"--grpo.{how}", "mine.py:look" if how == "tools" else "mine.py:show", "--grpo.reward", "mine.py:reward"]
    kit_recipes.run("grpo", *flags, hooks=[watch])

    ids, greedy = asked[2]
    pictures = image_processor("qwen3_vl")(
        [Image.open(f"pictures/{x}") for x in [*first, "tall.png", "b.png"]], return_tensors="pt"
    )
    theirs, ids = kit.reference(source), torch.tensor([ids])
    logits = theirs(ids, **pictures, mm_token_type_ids=(ids == theirs.config.image_token_id).long()).logits
    assert logits[0, -1].argmax() == greedy and ours[0] > 0


def test_a_picture_for_a_model_that_is_blind_is_an_error(models, monkeypatch):
    kit_agents.write(SEEING)
    kit_agents.script(monkeypatch, ["a"], source=models())
    flags = flags_for(models(), [{"prompt": "why"}], "--grpo.env", "mine.py:show", "--grpo.reward", "mine.py:reward")
    with pytest.raises(UserError, match=r"(?s)has a picture, and the model takes none.*--grpo.env failed"):
        kit_recipes.run("grpo", *flags)
