"""What the Python API does to the process that calls it. Each test runs a fresh interpreter."""

import json
import subprocess
import sys

import psutil
from jupyter_client.manager import start_new_kernel

from tests.support.commands import has_exited
from tests.support.labeled import generate_topic_rows
from tests.support.services import wait_until

STATE_SCRIPT = """
import csv, gc, json, locale, logging, os, random, signal, sys, warnings
# Importing these adds their own warning filters and loggers, and rich draws one random number.
import huggingface_hub.utils.logging, numpy, openpyxl, pyarrow, rich.style, scipy.sparse, scipy.special

def capture_state():
    umask = os.umask(0)
    os.umask(umask)
    loggers = [logging.getLogger(name) for name in (None, "sentmill", "huggingface_hub")]
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "cwd": os.getcwd(),
        **{f"environment {name}": value for name, value in os.environ.items()},
        "umask": umask,
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        **{f"logger {logger.name}": (logger.level, list(logger.handlers)) for logger in loggers},
        **{f"warnings {entry}": True for entry in warnings.filters},
        "csv": csv.field_size_limit(),
        "locale": locale.setlocale(locale.LC_ALL),
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
        "path": list(sys.path),
        "random": hash(random.getstate()),
        "numpy.random": hash(numpy.random.get_state()[1].tobytes()),
        "arrow": (pyarrow.cpu_count(), pyarrow.io_thread_count(), pyarrow.default_memory_pool().backend_name),
        "hub": huggingface_hub.utils.are_progress_bars_disabled(),
    }

before = capture_state()
import sentmill

model = sys.argv[1]
sentmill.embed_texts(["a dog"], model=model)
sentmill.score_topics("labeled.csv", output="scored.xlsx", model=model, topics=["dog", "rain"])
options = {"frozen": True, "skip_baseline_check": True}
job = sentmill.train_topics("scored.xlsx", text="text", label="label", model=model, name="head", **options)
sentmill.write_job_report(job)
try:
    sentmill.get_model("not a Hub id")
except sentmill.InputError:
    pass
after = capture_state()
import pandas

print(json.dumps({
    "changed": [name for name in before | after if before.get(name) != after.get(name)],
    "runtimes": sorted({"torch", "transformers", "openvino"} & sys.modules.keys()),
    "arrow_detects_pandas": pyarrow.array(pandas.Series([float("nan")])).null_count == 1,
}))
"""

FORK_SCRIPT = """
import os, sys, psutil, sentmill

def embed_text():
    sentmill.embed_texts(["a dog"], model=sys.argv[1])
    (child,) = [child.pid for child in psutil.Process().children() if "-m" in child.cmdline()]
    return child

first_child = embed_text()
reader, writer = os.pipe()
if os.fork() == 0:
    os.write(writer, str(embed_text()).encode())
    sys.stdin.read()
    sys.exit()
os.close(writer)
print(first_child, os.read(reader, 20).decode(), embed_text(), flush=True)
sys.stdin.read()
"""


def test_calls_change_no_process_wide_state(sentmill, tiny_models):
    sentmill.write("labeled.csv", generate_topic_rows(40))
    environment = {name: value for name, value in sentmill.environment.items() if not name.startswith("KMP_")}
    result = subprocess.run(
        [sys.executable, "-c", STATE_SCRIPT, tiny_models.encoder()],
        capture_output=True,
        text=True,
        cwd=sentmill.directory,
        env=environment,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {"changed": [], "runtimes": [], "arrow_detects_pandas": True}


def test_a_forked_process_neither_uses_nor_prolongs_the_warm_child(sentmill, tiny_models):
    with subprocess.Popen(
        [sys.executable, "-c", FORK_SCRIPT, tiny_models.encoder()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=sentmill.environment,
    ) as caller:
        first_child, forked_child, last_child = (psutil.Process(int(pid)) for pid in caller.stdout.readline().split())
        assert first_child == last_child != forked_child
        caller.kill()
        wait_until(lambda: has_exited(first_child))
        assert not has_exited(forked_child)
    wait_until(lambda: has_exited(forked_child))


def test_a_notebook_shows_progress_and_removes_it(sentmill, tiny_models):
    manager, client = start_new_kernel(
        env=sentmill.environment | {"IPYTHONDIR": str(sentmill.home)}, cwd=sentmill.directory
    )
    messages = []
    try:
        code = (
            f"import sentmill; rows = sentmill.embed_texts(['a dog'] * 30, model='{tiny_models.encoder()}', "
            f"shard_rows=1)"
        )
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=240)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    displays = [message["content"] for message in messages if message["msg_type"].endswith("display_data")]
    assert displays[0]["data"]["text/html"].startswith("<progress")
    assert displays[-1]["data"]["text/html"] == ""
    assert len({display["transient"]["display_id"] for display in displays}) == 1
