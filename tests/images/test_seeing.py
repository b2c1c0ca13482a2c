"""Models that see, against transformers' processors and models."""

import base64
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from intel_spec import IntelSpecError, Session
from intel_spec.decoding.runner import Feed
from intel_spec.engines.base.conformance import logits_of
from intel_spec.images import files
from intel_spec.images.cutting import MOST_TOKENS, scale_whole
from intel_spec.images.files import data_of, read_image
from support.checks import FINE, assert_accepted_and_rejected, mean_kl
from support.vision import chat_about, file_bytes, greedy_tokens, picture, save_seeing

NEW = {"max_new_tokens": 24}


@pytest.fixture(scope="module", params=["idefics3", "qwen3_5"])
def seeing(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, *save_seeing(folder, request.param)


@pytest.fixture(scope="module")
def session(library, seeing, exported):
    return Session(exported(seeing[0], draft_model="self", prune_layers=0))


@pytest.mark.parametrize("sizes", [[(50, 38)], [(9, 30), (14, 14)]])
def test_a_float_export_gives_the_tokens_of_transformers(seeing, exported, sizes):
    chat = chat_about(*(picture(size=size) for size in sizes))
    prompt, expected = greedy_tokens(*seeing[1:], chat, 12)
    session = Session(exported(seeing[0], weight_format="fp32"))
    assert list(map(int, session.requests.build(chat, {}).prompt)) == prompt
    assert session.generate(chat, max_new_tokens=12).token_ids == expected


def test_the_executor_gives_the_logits_of_the_graph(seeing, session, exported):
    prompt = session.requests.build(chat_about(picture(), picture(1, (20, 40))), {}).prompt
    stock = Session(session.models.folder.path, kernels="stock").models.pair().target.runner
    native = Session(session.models.folder.path, **FINE).models.pair().target.runner
    actual = logits_of(native, prompt)
    assert mean_kl(logits_of(stock, prompt), actual) < 1e-5
    assert mean_kl(logits_of(native, list(map(int, prompt))), actual) > 0.01
    np.testing.assert_array_equal(logits_of(native, prompt, step=3), actual)


def test_a_slot_that_reads_its_text_again_sees_the_image_again(session):
    prompt = session.requests.build(chat_about(picture()), {}).prompt
    runner = session.models.pair().target.runner
    runner.forward([Feed(slot := runner.open(), 0, prompt[:-20] + (9,) * 5)])
    [again] = runner.forward([Feed(slot, len(prompt) - 23, prompt[-23:])])
    runner.release(slot)
    np.testing.assert_array_equal(again.row(0), logits_of(runner, prompt)[-1])


@pytest.mark.parametrize("options", [{}, {"seed": 3, "temperature": 1.0}])
def test_a_draft_that_reads_only_text_leaves_the_answer_the_same(session, options):
    chat, options = chat_about(picture()), options | {"max_new_tokens": 120}
    plain = session.generate(chat, speculate=False, **options)
    fast = session.generate(chat, num_assistant_tokens=3, **options)
    assert fast.token_ids == plain.token_ids == session.generate(chat, **options).token_ids
    assert_accepted_and_rejected(fast.stats)


def test_the_prefix_cache_tells_two_images_apart(session):
    first, second = (chat_about(picture(seed)) for seed in (5, 6))
    answer, other = session.generate(first, **NEW), session.generate(second, **NEW)
    assert other.token_ids == session.generate(second, use_cache=False, **NEW).token_ids
    assert other.token_ids != answer.token_ids
    assert other.stats.cached_tokens < 10
    more = [*first, {"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Why?"}]
    later = session.generate(more, **NEW)
    assert later.stats.cached_tokens >= answer.stats.prompt_tokens - len("?assistant\n\n") - 1
    assert later.token_ids == session.generate(more, use_cache=False, **NEW).token_ids


def test_a_file_its_bytes_and_its_data_url_are_one_image(session, tmp_path, cli):
    data = file_bytes(picture())
    (file := tmp_path / "a picture.png").write_bytes(data)
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    expected = session.generate(chat_about(picture()), **NEW).token_ids
    as_openai = chat_about()
    as_openai[0]["content"].insert(0, {"type": "image_url", "image_url": {"url": url}})
    for chat in as_openai, *map(chat_about, (data, file, str(file), url)):
        assert session.generate(chat, **NEW).token_ids == expected
    flags = "--image", file, "-p", "What is this?", "--json", "--max-new-tokens", 24
    assert (
        json.loads(cli("generate", "-m", session.models.folder.path, *flags)[1])["token_ids"]
        == expected
    )


def test_a_typed_placeholder_stays_text(session):
    text = session.models.tokenizer.name_of(259)
    prompt = session.requests.build(chat_about(picture(), text=text), {}).prompt
    assert 259 not in prompt  # which no piece of an image equals
    assert session.models.tokenizer.decode(prompt).count(text) == 1


def test_what_cannot_be_seen_is_refused(session, bundle, tmp_path):
    with pytest.raises(IntelSpecError, match="cannot see images, since llama"):
        Session(bundle).generate(chat_about(picture()))
    with pytest.raises(IntelSpecError, match="may hold 16 images"):
        session.generate(chat_about(*[picture()] * 17))
    with pytest.raises(IntelSpecError, match="context of 40"):
        Session(session.models.folder.path, max_context=40).generate(chat_about(picture()))
    folder = shutil.copytree(session.models.folder.path, tmp_path / "blind")
    for file in folder / "intel_spec.json", *folder.glob("openvino_vision*"):
        file.unlink()
    with pytest.raises(IntelSpecError, match="lacks its encoder"):
        Session(folder).generate(chat_about(picture()))


def test_an_image_as_people_save_it_reads_like_a_clean_one():
    clean = picture().quantize(16).convert("RGB")
    (turned := Image.Exif())[0x0112] = 6
    clear = clean.convert("RGBA")
    clear.putpixel((0, 0), (0, 0, 0, 0))
    for data in (
        *(file_bytes(clean, kind) for kind in ("BMP", "TIFF")),
        file_bytes(clean, "WEBP", lossless=True),
        file_bytes(picture().quantize(16), "GIF"),
        file_bytes(clean.convert("CMYK"), "TIFF"),
        file_bytes(clean.rotate(90, expand=True), exif=turned),
    ):
        np.testing.assert_array_equal(read_image(data), clean)
    assert read_image(file_bytes(clear)).getpixel((0, 0)) == (255, 255, 255)
    deep = Image.fromarray(np.full((4, 4), 100 * 257, np.uint16))
    assert read_image(file_bytes(deep)).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "not in a known format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not in a known format"),
        (file_bytes(picture())[:200], "is damaged"),
        (file_bytes(Image.new("1", (8000, 8000))), "50,000,000 pixels"),
        (bytes(files.MAX_IMAGE_BYTES + 1), "20 MiB"),
        ("no such file.png", "Cannot read the image no such"),
        (7, "a path, a file's bytes"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_refused_with_its_cause(source, message):
    with pytest.raises(IntelSpecError, match=message):
        read_image(source)


def test_only_data_urls_are_read():
    for url in "http://localhost/a.png", "file:///a.png", "a.png", None:
        with pytest.raises(IntelSpecError, match="must be a data URL"):
            data_of(url)
    with pytest.raises(IntelSpecError, match="not valid base64"):
        data_of("data:image/png;base64,***")


def test_a_large_whole_image_is_scaled_to_the_limit_and_says_so(caplog):
    cut = scale_whole(Image.new("RGB", (4000, 3000)), {"size": {"longest_edge": 2**24}}, 32)
    assert 0.9 * MOST_TOKENS < cut.rows * cut.columns <= MOST_TOKENS
    assert "scaled down" in caplog.text
