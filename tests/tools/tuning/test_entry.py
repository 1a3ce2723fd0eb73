"""`tw.tune` with real workers. Nothing here judges a time."""

import os

import pytest

import tilewright as tw
from tests.conftest import require_module
from tests.models import assert_close, reference
from tests.tools.tuning.subjects import FEEDS, PRODUCTS
from tilewright.compiler import tuning_log
from tilewright.target import parse_target


def check_log(log, result, target):
    records = tuning_log.read(log)
    assert result.failures == 0
    assert sum(x.status in ("timed", "checked") for x in records) == result.trials > 0
    assert {x.kernel for x in records} <= {x.key for x in result.kernels}
    assert all(x.dims == {"rows": 13} for x in records)
    kept = {x.key: [x.choices] for x in result.kernels if x.choices}
    assert tuning_log.winners(records, parse_target(target)) == kept
    lib = tw.compile(PRODUCTS, target, tuning_log=log)
    assert_close(lib.run(FEEDS), reference(PRODUCTS, FEEDS))
    return records


@pytest.mark.slow
def test_on_a_server(tmp_path, monkeypatch):
    require_module("grpc")
    with monkeypatch.context() as patch:
        patch.setenv("TILEWRIGHT_NUM_THREADS", "1")
        server = tw.rpc.Server("127.0.0.1")
    with server, tw.rpc.connect(server.host, server.port, server.token) as remote:
        result = tw.tune(PRODUCTS, tmp_path / "log", 6, inputs=FEEDS, remote=remote)
        assert check_log(tmp_path / "log", result, remote.target)[0].target["cores"] == 1
        server.terminate()
        with pytest.raises(tw.Error, match="cannot start a tuning worker"):
            tw.tune(PRODUCTS, tmp_path / "log", 6, "llvm", remote=remote)


@pytest.mark.slow
@pytest.mark.cuda
def test_on_a_gpu(tmp_path, monkeypatch):
    # A worker's search path is this one's, and the simulator has to see it compile.
    for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        monkeypatch.syspath_prepend(folder)
    result = tw.tune(PRODUCTS, tmp_path / "log", 6, "cuda", dims={"rows": 13})
    records = check_log(tmp_path / "log", result, "cuda")
    assert all("gpu_tiles.0" in x.choices for x in records)
    assert all((x.ratio is None) == result.simulated for x in records)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "over 0"),
        ({"timeout": "long"}, "timeout"),
        ({"remote": "host:1"}, "must be a session"),
        ({"inputs": FEEDS, "dims": {"rows": 1}}, "leave it out"),
        ({"dims": {"rows": -1}}, "dims must map"),
        ({"dims": {"columns": 1}}, "open dimensions are"),
        ({"log": "/dev/null/log"}, "cannot write"),
        ({"log": __file__}, "is not a tuning log"),
        ({"start": 3}, "start must map"),
    ],
)
def test_mistakes(tmp_path, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.tune(PRODUCTS, **{"log": tmp_path / "log"} | options)
