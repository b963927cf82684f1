"""SGLang on a CPU, with a tiny model. Usage: server.py OUT PORT

A role is delayed while OUT holds a file named slow-ROLE, and hangs once it holds hang-ROLE.
"""

import os
import sys
import time
import types
from pathlib import Path

OUT = Path(sys.argv[1])


class NoKernels(types.ModuleType):
    """PyPI has SGLang's kernels only for GPUs. It imports them, and on a CPU uses torch's."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


def planted_delay(role, seconds):
    if (OUT / f"slow-{role}").exists():
        time.sleep(seconds)
    if (OUT / f"hang-{role}").exists():
        time.sleep(3600)


def plant(cls, method, role, seconds):
    original = getattr(cls, method)

    def delayed(*args, **options):
        planted_delay(role, seconds)
        if role == "scheduler":
            with (OUT / "losses-0").open("a") as file:
                print(0, file=file)
        return original(*args, **options)

    setattr(cls, method, delayed)


def prepare():
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    sys.modules["sgl_kernel"] = NoKernels("sgl_kernel")
    from sglang.srt.managers.detokenizer_manager import DetokenizerManager
    from sglang.srt.managers.scheduler import Scheduler

    plant(Scheduler, "process_batch_result", "scheduler", 0.1)
    plant(DetokenizerManager, "handle_batch_token_id_out", "detokenizer", 0.8)


def serve():
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    sys.path.append(str(Path(__file__).parents[1] / "frameworks"))
    from tiny import tiny_model

    for part in tiny_model(hidden_size=1024, layers=8):
        part.save_pretrained(OUT / "model")
    options = f"""--model-path {OUT}/model --device cpu --attention-backend torch_native
        --host 127.0.0.1 --port {sys.argv[2]} --max-total-tokens 2048 --disable-overlap-schedule"""
    run_server(prepare_server_args(options.split()))


# Its workers are spawned, and import this file again.
prepare()
if __name__ == "__main__":
    serve()
