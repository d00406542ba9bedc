"""Measures `skerry serve`, which it starts itself on 127.0.0.1.

python -m benchmarks.serving throughput MODEL     tokens a second over HTTP and through the Python API
python -m benchmarks.serving load MODEL           many clients at once, a third of which leave midway
"""

import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import aclosing, contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

import skerry
from benchmarks import argument_parser

LONGEST_ROUND = 600  # seconds
MEMORY_SLACK = 32 << 20
OPENING = "The keeper wrote down every ship that passed the light, and the weather that it passed in. "


@contextmanager
def serving(model, *options):
    """Yields the address of a server in a process of its own."""
    command = [sys.executable, "-m", "skerry", "serve", str(model), "--host", "127.0.0.1", "--port", "0", *options]
    environment = {name: value for name, value in os.environ.items() if name != "SKERRY_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            said = ""
            for line in process.stderr:
                if line.startswith("Serving "):
                    break
                said += line
            else:
                raise SystemExit(f"The server did not start:\n{said}")
            yield line.split()[-1]
            process.terminate()
            log = process.communicate(timeout=60)[1]
            if log or process.returncode:
                raise SystemExit(f"The server ended with status {process.returncode}:\n{log}")
        finally:
            process.kill()


def client_of(url):
    limits = httpx.Limits(max_connections=None)
    return httpx.AsyncClient(base_url=url, timeout=LONGEST_ROUND, limits=limits, trust_env=False)


def greedy(tokens):
    return {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def prompts_for(count, shared_sentences=0):
    return [f"{OPENING * shared_sentences}On day {index + 1} of the year {1700 + 7 * index}," for index in range(count)]


async def stream_text(client, prompt, tokens, leave_after=None):
    """The answer, or as much as has come in `leave_after` events."""
    texts, body = [], {"prompt": prompt, "stream": True, **greedy(tokens)}
    async with (
        client.stream("POST", "/v1/completions", json=body) as response,
        aclosing(response.aiter_lines()) as lines,
    ):
        response.raise_for_status()
        async for line in lines:
            if line.startswith("data: {"):
                texts.append(json.loads(line[6:])["choices"][0]["text"])
            if len(texts) == leave_after:
                break
    return "".join(texts)


async def read_metrics(client):
    families = text_string_to_metric_families((await client.get("/metrics")).text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


async def load_round(url, prompts, expected, tokens, seed):
    """Returns what went wrong, and the metrics once the server is idle."""
    chance = random.Random(seed)
    leavers = {i: chance.randint(1, tokens // 2) for i in chance.sample(range(len(prompts)), len(prompts) // 3)}
    async with asyncio.timeout(LONGEST_ROUND), client_of(url) as client:
        asking = [stream_text(client, prompt, tokens, leavers.get(i)) for i, prompt in enumerate(prompts)]
        answers = await asyncio.gather(*asking, return_exceptions=True)
        for _ in range(100):
            metrics = await read_metrics(client)
            if not (metrics["skerry_queue_length",] or metrics["skerry_pages", "held"]):
                break
            await asyncio.sleep(0.1)
    faults = [
        f"client {i} got {answer!r}, not {right!r}"
        for i, (answer, right) in enumerate(zip(answers, expected, strict=True))
        if not (isinstance(answer, str) and (right.startswith(answer) if i in leavers else answer == right))
    ]
    left = (("skerry_queue_length",), ("skerry_pages", "held"), ("skerry_generations_total", "failed"))
    return faults + [f"{' '.join(key)} is {metrics[key]:g}" for key in left if metrics.get(key)], metrics


def load(arguments):
    prompts = prompts_for(arguments.clients, shared_sentences=4)
    with skerry.load(arguments.model, threads=arguments.threads) as model:
        expected = [done.text for done in model.generate_batch(prompts, **greedy(arguments.tokens))]
    faults, memory, pages = [], [], set()
    # A small prefix tree is full, and evicting, from the first round on.
    with serving(arguments.model, "--prefix-cache", "64MiB", *thread_option(arguments)) as url:
        for number in range(arguments.rounds):
            found, metrics = asyncio.run(load_round(url, prompts, expected, arguments.tokens, number))
            free, held, cached = (int(metrics["skerry_pages", state]) for state in ("free", "held", "cached"))
            memory.append(metrics.get(("process_resident_memory_bytes",), 0))  # only Linux reports it
            pages.add(free + held + cached)
            faults += found
            print(
                f"round {number + 1}: {len(found)} faults; pages: {free} free, {cached} in the prefix tree, "
                f"{held} held; {memory[-1] / 2**20:.0f} MiB",
                flush=True,
            )
    if len(pages) > 1:
        faults.append(f"the pages add up to {sorted(pages)}")
    if (growth := memory[-1] - memory[len(memory) // 2 - 1]) > MEMORY_SLACK:
        faults.append(f"memory grew by {growth / 2**20:.0f} MiB in the later rounds")
    if faults:
        raise SystemExit("\n".join(faults))


def throughput(arguments):
    """The two take turns, so that both meet the same noise. The client shares the machine with the server."""

    async def over_http(url, prompts):
        async with client_of(url) as client:
            await client.get("/health")
            began = time.perf_counter()
            await asyncio.gather(*(stream_text(client, prompt, arguments.tokens) for prompt in prompts))
            return time.perf_counter() - began

    def in_python(model, prompts):
        began = time.perf_counter()
        model.generate_batch(prompts, **greedy(arguments.tokens))
        return time.perf_counter() - began

    print("| streams | Python API, tokens/s | HTTP, tokens/s | HTTP / Python |\n|---|---|---|---|")
    with (
        serving(arguments.model, *thread_option(arguments)) as url,
        skerry.load(arguments.model, threads=arguments.threads) as model,
    ):
        for streams in (1, 16):
            prompts = prompts_for(streams)
            turns = [
                (in_python(model, prompts), asyncio.run(over_http(url, prompts))) for _ in range(arguments.rounds + 1)
            ]
            python, http = (streams * arguments.tokens / statistics.median(t) for t in zip(*turns[1:], strict=True))
            print(f"| {streams} | {python:.1f} | {http:.1f} | {http / python:.3f} |", flush=True)


def thread_option(arguments):
    return ["--threads", str(arguments.threads)] if arguments.threads else []


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("run", choices=("throughput", "load"))
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128, help="in each answer")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clients", type=int, default=64, help="of the load run")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    {"throughput": throughput, "load": load}[arguments.run](arguments)


if __name__ == "__main__":
    main()
