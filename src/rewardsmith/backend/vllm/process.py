"""Starting and stopping vLLM servers on this machine."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from rewardsmith.backend.models.language_model import LanguageModel
from rewardsmith.backend.models.memory import kv_bytes, total_memory
from rewardsmith.backend.options import EngineOptions
from rewardsmith.backend.text.revisions import split_revision
from rewardsmith.backend.text.tokenizer import base_of
from rewardsmith.backend.vllm.client import VllmClient
from rewardsmith.backend.vllm.gpus import server_dtype, server_gpus, shared_bytes
from rewardsmith.backend.workers.model_worker import ModelWorker
from rewardsmith.core import timeouts
from rewardsmith.core.endpoint import Endpoint
from rewardsmith.errors import EngineError, EngineUnavailable, InputError

_SECONDS_TO_START = 1800.0
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MAX_SHARE_OF_A_GPU = 0.9
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "PYTHONPATH": str(Path(__file__).with_name("plugin")),
}
_ON_A_CPU = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}
# With these, vLLM's workers would take themselves for ranks of the trainer.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "MASTER_", "TORCHELASTIC_")


@dataclass(eq=False)
class ServerProcess:
    python: str
    arguments: list[str]
    environment: dict[str, str]
    timeout: float
    client: VllmClient = field(init=False)
    _process: subprocess.Popen | None = None
    _log: IO[bytes] | None = None

    def start(self) -> None:
        """Replace the running server, if there is one. `wait` says when the new one is ready."""
        self.stop()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.client = VllmClient(Endpoint(f"http://127.0.0.1:{port}"), self.timeout)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        address = ["--host", "127.0.0.1", "--port", str(port)]
        try:
            self._process = subprocess.Popen(
                [self.python, "-P", "-m", "rewardsmith_serve", *self.arguments, *address],
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # It ignores Ctrl-C, so that the run can finish its step.
            )
        except OSError as error:
            raise InputError(f"--vllm-python can't be run: {error}") from error

    def wait(self) -> None:
        assert self._process
        seconds = max(_SECONDS_TO_START, self.timeout)
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(EngineUnavailable):
                return self.client.get("/health")
            timeouts.pause(0.2, "vLLM")
        fate = "exited" if self._process.poll() is not None else f"took over {seconds:g} seconds"
        raise EngineError(f"vLLM {fate} while starting.{self.last_errors()}")

    def last_errors(self) -> str:
        """The lines of its output that name an error, to append to a message."""
        assert self._log
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), 2**16, max(0, size - 2**16)).decode(errors="replace")
        lines = [line.strip() for line in tail.splitlines() if "rror: " in line]
        shown = list(dict.fromkeys(line[-400:] for line in lines))[-4:]
        return "".join(f"\n  {line}" for line in shown) + "\n" * bool(shown)

    def stop(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
        if self._log:
            self._log.close()
        self._process = self._log = None


def plan_servers(
    policy: ModelWorker[LanguageModel], name: str, options: EngineOptions, timeout: float
) -> list[ServerProcess]:
    """One for each group of --vllm-tensor-parallel GPUs. `name` is where the model came from."""
    if not (options.vllm_python or find_spec("vllm")):
        raise InputError(
            "--engine vllm needs vLLM. Run: pip install 'rewardsmith[vllm]'. "
            "Or name an interpreter that has it with --vllm-python, or a server with --vllm-url."
        )
    compute, size = policy.backbone.compute, options.vllm_tensor_parallel or 1
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_VARIABLES)}
    environment |= _ENVIRONMENT | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    environments = [_ON_A_CPU | environment]
    if compute.device.type == "cuda" or options.vllm_gpus:
        gpus = server_gpus(policy, options)
        groups = [",".join(gpus[n : n + size]) for n in range(0, len(gpus) - size + 1, size)]
        environments = [environment | {"CUDA_VISIBLE_DEVICES": group} for group in groups]
    python, arguments = options.vllm_python or sys.executable, _arguments(policy, name, options)
    return [ServerProcess(python, arguments, own, timeout) for own in environments]


def _arguments(policy: ModelWorker[LanguageModel], name: str, options: EngineOptions) -> list[str]:
    backbone, (location, revision) = policy.backbone, split_revision(base_of(name))
    compute, shared = backbone.compute, shared_bytes(policy, options)
    # NCCL needs vLLM's communicator in the trainer, and no two of its ranks on one GPU.
    nccl = compute.device.type == "cuda" and not shared and not options.vllm_python
    settings: dict[str, object] = {
        "model": location,
        "revision": revision,
        "dtype": server_dtype(policy, options),
        "max-model-len": "auto",
        "generation-config": "vllm",
        "logprobs-mode": "processed_logprobs",
        "tensor-parallel-size": options.vllm_tensor_parallel,
        "weight-transfer-config": json.dumps({"backend": "nccl" if nccl else "gloo"}),
        "worker-extension-cls": "rewardsmith_gloo.Extension",
        "trust-remote-code": compute.trust_remote_code,
        "disable-uvicorn-access-log": True,
    }
    if lora := getattr(backbone.model, "peft_config", {}).get("default"):
        rank = next((each for each in _LORA_RANKS if each >= lora.r), lora.r)
        settings |= {"enable-lora": True, "max-lora-rank": rank}
    if shared:
        share = min(round(shared / total_memory(compute.device), 3), _MAX_SHARE_OF_A_GPU)
        settings |= {"enable-sleep-mode": True, "gpu-memory-utilization": share}
    if compute.device.type == "cpu" and not options.vllm_gpus:
        # By default, vLLM would take most of the main memory.
        cache = kv_bytes(backbone) * compute.budgets.kv_cache_tokens
        settings |= {"enforce-eager": True, "kv-cache-memory-bytes": cache}
    given = [[f"--{k}"] if v is True else [f"--{k}", str(v)] for k, v in settings.items() if v]
    try:
        return [*(word for words in given for word in words), *shlex.split(options.vllm_args or "")]
    except ValueError as error:
        raise InputError(f"--vllm-args can't be split into words: {error}.") from error
