"""An HTTP service that embeds texts with a sentence transformer, in batches, on every GPU.

One kernel pads a batch's tokens, ONNX Runtime runs the model, and two kernels make a unit vector of
each text's tokens. With onnxruntime-gpu the model runs on each GPU, and otherwise on the CPU.

    pip install aiohttp onnxruntime "tokenizers>=1"
    python examples/inference.py --port 8080
    curl -d 'The cat sat on the mat.' localhost:8080/embed
"""

import argparse
import asyncio
import math
from pathlib import Path

import numpy as np
import onnxruntime
from aiohttp import web
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import asyncaccel as aa

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256


@aa.kernel
def pad(index, tokens, starts, ids, mask, types):
    row, column = index
    at = starts[row] + column
    is_token = at < starts[row + 1]
    ids[index] = tokens[at] if is_token else 0
    mask[index] = is_token
    types[index] = 0


@aa.kernel
def add_tokens(index, hidden, starts, sums):
    row, feature = index
    total = 0.0
    for column in range(starts[row + 1] - starts[row]):
        total += hidden[row, column, feature]
    sums[index] = total


@aa.kernel
def normalise(row, vectors):
    squares = 0.0
    for feature in range(vectors.shape[1]):
        squares += vectors[row, feature] ** 2
    for feature in range(vectors.shape[1]):
        vectors[row, feature] /= math.sqrt(squares)


class Model:
    """One device's copy. It reads and writes our arrays where they are."""

    def __init__(self, path: str, device: aa.Device):
        cuda = "CUDAExecutionProvider"
        wants_gpu = device.kind == "cuda" and cuda in onnxruntime.get_available_providers()
        provider = (cuda, {"device_id": device.index}) if wants_gpu else "CPUExecutionProvider"
        self.session = onnxruntime.InferenceSession(path, providers=[provider])
        self.is_on_gpu = cuda in self.session.get_providers()
        self.place = ("cuda", device.index) if self.is_on_gpu else ("cpu", 0)
        self.width = self.session.get_outputs()[0].shape[-1]

    def run(self, ids: aa.Array, mask: aa.Array, types: aa.Array, hidden: aa.Array) -> None:
        def described(array: aa.Array):
            pointer = array.data.ptr if self.is_on_gpu else array.ctypes.data
            return *self.place, array.dtype.type, array.shape, pointer

        binding = self.session.io_binding()
        binding.bind_input("input_ids", *described(ids))
        binding.bind_input("attention_mask", *described(mask))
        binding.bind_input("token_type_ids", *described(types))
        binding.bind_output("last_hidden_state", *described(hidden))
        self.session.run_with_iobinding(binding)  # returns once its own stream has finished

    async def embed(self, queue: aa.Queue, texts: list[list[int]]) -> np.ndarray:
        rows, columns = len(texts), max(map(len, texts))
        tokens = queue.to_device(np.concatenate(texts))
        starts = queue.to_device(np.cumsum([0, *map(len, texts)]))
        # Kernels can use mapped memory too, which is where a model on the CPU needs its arrays.
        empty = queue.empty if self.is_on_gpu else queue.device.mapped
        inputs = [empty((rows, columns), np.int64) for _ in range(3)]
        hidden = empty((rows, columns, self.width), np.float32)
        vectors = queue.empty((rows, self.width), np.float32)

        queue.launch(pad, (rows, columns), tokens, starts, *inputs)
        queue.host_task(self.run, *inputs, hidden)
        queue.launch(add_tokens, vectors.shape, hidden, starts, vectors)
        queue.launch(normalise, rows, vectors)
        return await queue.to_host(vectors)


def model_file(model: str, name: str) -> str:
    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


def application(pool: aa.Pool, model: str, timeout: float) -> web.Application:
    path = model_file(model, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(model_file(model, "tokenizer.json")).compile()
    batcher: web.AppKey = web.AppKey("batcher")
    models: dict[aa.Device, Model] = {}

    def tokens_of(text: str) -> list[int]:
        return tokenizer.encode(text, padding=None, truncation=None).ids

    async def load(queue: aa.Queue) -> Model:
        loaded = await queue.host_task(Model, path, queue.device)
        await loaded.embed(queue, [tokens_of("This compiles every kernel.")])
        return loaded

    async def embed(queue: aa.Queue, texts: list[list[int]]) -> np.ndarray:
        return await models[queue.device].embed(queue, texts)

    async def lifetime(app: web.Application):
        async with pool, pool.batcher(embed, max_size=32, max_waiting=256) as app[batcher]:
            models.update(await pool.each(load))
            yield

    async def handle(request: web.Request) -> web.Response:
        try:
            async with asyncio.timeout(timeout):
                tokens = tokens_of(await request.text())
                if len(tokens) > MAX_TOKENS:
                    raise web.HTTPBadRequest(text=f"{len(tokens)} tokens; at most {MAX_TOKENS} fit")
                vector = await request.app[batcher](tokens)
        except (UnicodeError, LookupError) as error:
            raise web.HTTPBadRequest(text=f"send the text in UTF-8: {error}") from None
        except aa.Overloaded as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        except TimeoutError:
            raise web.HTTPGatewayTimeout(text=f"no result within {timeout} s") from None
        return web.json_response(vector.tolist())

    app = web.Application(client_max_size=1 << 14, handler_args={"handler_cancellation": True})
    app.cleanup_ctx.append(lifetime)
    app.add_routes([web.post("/embed", handle)])
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--model", default=MODEL, help="on the Hugging Face Hub, or a folder")
    parser.add_argument("--timeout", type=float, default=10.0, help="seconds for each request")
    options = parser.parse_args()
    # Two queues, so that one batch is prepared while the model runs another.
    app = application(aa.Pool(queues=2), options.model, options.timeout)
    web.run_app(app, host="127.0.0.1", port=options.port, shutdown_timeout=options.timeout + 1)


if __name__ == "__main__":
    main()
