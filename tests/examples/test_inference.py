import asyncio
import runpy
from contextlib import AsyncExitStack

import numpy as np
import pytest
from aiohttp.test_utils import TestClient, TestServer
from support import ROOT

import asyncaccel as aa

onnxruntime = pytest.importorskip("onnxruntime")
tokenizers = pytest.importorskip("tokenizers")

TEXTS = [
    "The cat sat on the mat.",
    "A kitten rests on a rug.",
    "Taxes rose.",
    "",
    "Grüße, 世界 " * 9,
]


def references(example):
    """Each text by itself, through ONNX Runtime's plain interface and NumPy."""
    names = ("onnx/model.onnx", "tokenizer.json")
    try:
        model, vocabulary = (example["model_file"](example["MODEL"], name) for name in names)
    except OSError as error:
        pytest.skip(f"cannot download {example['MODEL']}: {error}")
    session = onnxruntime.InferenceSession(model)
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary).compile()
    for text in TEXTS:
        ids = np.array([tokenizer.encode(text, padding=None).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, inputs)[0][0].mean(axis=0)
        yield mean / np.linalg.norm(mean)


async def test_batches_give_each_texts_own_vector_and_compile_nothing(
    device, tmp_path, monkeypatch
):
    async def post(body):
        async with client.post("/embed", data=body) as response:
            return await response.json() if response.ok else response.status

    monkeypatch.setenv("ASYNCACCEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ASYNCACCEL_DEVICE", device.kind)
    example = runpy.run_path(str(ROOT / "examples" / "inference.py"))
    expected, pool = list(references(example)), aa.Pool(queues=1)
    app = example["application"](pool, example["MODEL"], timeout=60)
    async with TestClient(TestServer(app, host="127.0.0.1")) as client:
        compiled = set(tmp_path.rglob("*"))
        with aa.profile() as profile, aa.check_races():
            bodies = [*TEXTS * 4, "word " * 300, b"\xff"]
            *vectors, too_long, not_text = await asyncio.gather(*map(post, bodies))
            async with AsyncExitStack() as stack:
                for other in pool.devices[:-1]:
                    await stack.enter_async_context(pool.queue(device=other))
                alone = await post(TEXTS[3])
        assert compiled and set(tmp_path.rglob("*")) == compiled
    np.testing.assert_allclose([*vectors, alone], [*expected * 4, expected[3]], atol=1e-5)
    assert np.dot(vectors[0], vectors[1]) > 0.5 > np.dot(vectors[0], vectors[2])
    assert too_long == not_text == 400
    batches = [event for event in profile.events if event.name == "pad"]
    assert len(batches) < len(vectors)
    assert {event.place for event in batches} == set(map(str, pool.devices))
