"""Answers as vLLM does, with no model, and misbehaves on request. tests/servers has the real servers.

It writes token 5 until it is aborted, or at once if few are asked for.
"""

import asyncio
import base64
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from aiohttp import web


class Pretence:
    def __init__(self, key=None, version="0.33.0", raw=False, copies=1, routes=None):
        self.key, self.version, self.raw, self.copies = key, version, raw, copies
        self.running, self.asked, self.resets, self.orders = {}, [], [], []
        self.routes = routes  # of every token, [layers, k]. Like SGLang at times, it has none after an abort.
        self.busy = 0  # resets to refuse
        self.missed = 0  # aborts to miss
        self.heeds_names = True
        self.hangs = False
        self.refusals = []  # statuses for the next requests
        self.app = web.Application()
        self.app.router.add_route("*", "/{route:.*}", self.answer)

    async def answer(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.Response(status=401)
        if self.refusals:
            return web.Response(status=self.refusals.pop())
        if self.hangs:
            await asyncio.Future()
        body = await request.json() if request.can_read_body else {}
        match request.path:
            case "/inference/v1/generate" if body["token_ids"] == [13]:
                return web.Response(status=400, text=f"no, {request.headers.get('Authorization')}")
            case "/inference/v1/generate":
                return web.json_response({"choices": [await self.generate(body)]})
            case "/abort_requests" if self.heeds_names or not body["request_ids"]:
                self.missed -= 1
                for name in (body["request_ids"] or self.running) if self.missed < 0 else ():
                    self.running.get(name, asyncio.Event()).set()
            case "/reset_prefix_cache":
                self.resets.append(len(self.resets) >= self.busy)
                return web.json_response({"success": self.resets[-1]})
            case "/get_world_size":
                return web.json_response({"world_size": 1 if request.query else self.copies})
            case "/pause" | "/collective_rpc" | "/resume":
                self.orders.append(request.path)
        return web.json_response({"version": self.version, "data": [{"max_model_len": 200}]})

    async def generate(self, body):
        settings, name = body["sampling_params"], f"generate-tokens-{body['request_id']}"
        self.asked.append(body)
        count, reason = settings["max_tokens"], "length"
        if count > 10:
            self.running[name] = asyncio.Event()
            await self.running[name].wait()
            del self.running[name]
            count, reason = 2, "abort"
        logp = -1 - (0 if self.raw else settings["temperature"])
        file = io.BytesIO()
        if self.routes and reason != "abort":
            rows = len(body["token_ids"]) + count - 1 - settings["routed_experts_prompt_start"]
            np.save(file, np.array([self.routes] * rows, np.uint8))
        return {
            "routed_experts": base64.b64encode(file.getvalue()).decode() or None,
            "token_ids": [5] * count,
            "logprobs": {"content": [{"logprob": logp}] * count},
            "finish_reason": reason,
        }


def install(folder, version="0.33.0", main="import pretend_vllm; pretend_vllm.main()"):
    """Makes `folder` hold a distribution named vllm, and gives the variables under which Python finds it."""
    (folder / "vllm/entrypoints/cli").mkdir(parents=True)
    (folder / "vllm/__init__.py").touch()
    (folder / "vllm/entrypoints/cli/main.py").write_text(main)
    (folder / f"vllm-{version}.dist-info").mkdir()
    (folder / f"vllm-{version}.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    return {
        "PYTHONPATH": f"{folder}:{Path(__file__).absolute().parent}",
        "REPORT": str(folder / "report.json"),
    }


def main():
    worker = subprocess.Popen(["sleep", "600"])
    report = {"words": sys.argv[1:], "environment": dict(os.environ), "pids": [os.getpid(), worker.pid]}
    Path(os.environ["REPORT"]).write_text(json.dumps(report))
    flags = dict(word.split("=", 1) for word in sys.argv if "=" in word)
    web.run_app(Pretence().app, host=flags["--host"], port=int(flags["--port"]))
