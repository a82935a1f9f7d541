"""What `carpool serve` makes of its arguments and its file, and what it refuses at once."""

import http.server
import socket
import sys
import threading

import pytest

from carpool.serve._messages import Failure
from carpool.serve._processes import template_environment
from carpool.serve._settings import Model, Settings, read_settings
from support import command, write_safetensors

FILE = """\
port = 9000
api_key = "sesame"
max_request = "1.5M"
options = "--dtype float32"

[models.chat]
model = "./weights"
priority = "high"
device = "cuda:1"
options = ["--max-model-len", 2048, "--dtype=half"]
environment = { VLLM_LOGGING_LEVEL = "DEBUG" }

[models."Qwen/Qwen2.5-0.5B"]
priority = -3
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("CARPOOL_PYTHON", sys.executable)
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def vllm_is_listed(folder, monkeypatch):
    """Only its metadata: whatever is refused with this is refused before vLLM is imported."""
    (folder / "vllm-0.33.0.dist-info").mkdir()
    (folder / "vllm-0.33.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.33.0\n")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


def test_models_are_named_on_the_command_line():
    settings = read_settings(["a=org/one", "--port", "0", "org/two", "--", "--seed", "1"])
    options = "--seed", "1"
    models = Model("a", "org/one", options), Model("org/two", "org/two", options)
    assert settings == Settings(models, "127.0.0.1", 0, None)


@pytest.mark.parametrize("saved", [FILE, "\ufeff" + FILE.replace("\n", "\r\n")], ids=["lf", "crlf"])
def test_the_file_gives_each_model_its_settings(saved, folder):
    (folder / "models.toml").write_text(saved)
    settings = read_settings([f"--config={folder}/models.toml", "--port=1", "--", "--seed", "1"])
    assert (settings.port, settings.api_key, settings.max_request) == (1, "sesame", 3 * 2**19)
    common = "--dtype", "float32", "--seed", "1"
    own = *common, "--max-model-len", "2048", "--dtype=half"
    assert settings.models == (
        Model("chat", f"{folder}/weights", own, 100, "cuda:1", {"VLLM_LOGGING_LEVEL": "DEBUG"}),
        Model("Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-0.5B", common, -3),
    )
    assert settings.models[0].option("--dtype") == "half"


def test_case_spaces_and_tildes_do_not_matter(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    models = "[models.a]\npriority = 'HIGH '\ndevice = 'CUDA:1'\n[models.b]\ndevice = ' cpu'"
    (folder / "models.toml").write_text(models)
    settings = read_settings(["--config=~/models.toml", "--max-request", " .5  Gi", "--port", " 1"])
    assert settings.models == (Model("a", "a", (), 100, "cuda:1"), Model("b", "b", device="host"))
    assert (settings.max_request, settings.port) == (2**29, 1)


def test_the_key_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert read_settings(["a"]).api_key == "sesame"
    assert read_settings(["a", "--api-key", "other"]).api_key == "other"


def test_a_device_is_counted_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    chosen = template_environment(Model("a", "a", device="cuda:1"), "cuda:1")
    assert chosen["CUDA_VISIBLE_DEVICES"] == "3"
    assert template_environment(Model("a", "a"), "cuda:0")["CUDA_VISIBLE_DEVICES"] == "5,3"


def test_a_model_of_several_ranks_takes_the_gpus_that_follow(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    model = Model("a", "a", ("-tp", "2", "--pipeline_parallel_size=2"), device="cuda:4")
    assert template_environment(model, "cuda:4")["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"


@pytest.mark.kinds("cuda")
def test_too_few_gpus_for_its_ranks_are_refused_at_once(vllm_is_listed, device, folder):
    (folder / "models.toml").write_text("[models.a]\ndevice = 'cuda:1'\noptions = '-tp 2'")
    assert "on cuda:1, cuda:2: this machine has" in refusal("--config", folder / "models.toml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no model"),
        ("[models.a]\nmodel = a/b", "not valid TOML: Invalid value (at line 2"),
        ("[models.a]\npriorty = 1", 'in [models.a], there is no setting "priorty"; did you mean'),
        ("[models.a]\nport = 1", "move it above the first [models.NAME]"),
        ("priority = 1\n[models.a]", "go under a line [models.NAME]"),
        ("[model.a]", 'did you mean "models"?'),
        ("[models.qwen2.5]", "a name with a dot needs quotes"),
        ("[[models]]\nmodel = 'a'", "models must be one table for each model"),
        ("[models.a]\npriority = true", "priority must be a whole number, high, normal or low"),
        ("[models.a]\ndevice = 0", 'device must be "host" or such as "cuda:0", not 0'),
        ("[models.a]\noptions = ['--dtype half']", "an option and its value in one item"),
        ("[models.a]\noptions = '--api_key=x'", "options cannot have --api-key"),
        ("[models.a]\noptions = {dtype = 'half'}", 'options must be text such as "--dtype'),
        ("[models.a]\noptions = '--x \"y'", "options has a quotation that is not closed"),
        ("[models.a.environment]\nCARPOOL_VLLM_SLICE = 'soon'", "SLICE must be a number of"),
        ("api_key = ''\n[models.a]", "api_key must be printable ASCII"),
        ("port = 70000\n[models.a]", "port must be from 0 to 65535"),
        ("max_request = '1,5M'\n[models.a]", "max_request must be a size such as 32M"),
        ("max_request = 1.5\n[models.a]", "max_request needs a unit, as in 1.5M"),
        ("# é".encode("latin-1"), "is not UTF-8"),
    ],
)
def test_a_bad_file_is_explained(text, words, folder):
    path = folder / "models.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(Failure) as caught:
        read_settings(["--config", str(path)])
    assert str(path) in str(caught.value) and words in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "needs a model"),
        (["a", "--dtype", "half"], 2, "no option --dtype; vLLM's options go after --"),
        (["a", "--port"], 2, "--port"),
        (["a", "--", "--port", "1"], 1, "cannot have --port"),
        (["a", "--", "b"], 1, "must begin with an option of vLLM's"),
        (["a=x", "a=y"], 1, 'two models are named "a"'),
        (["a="], 1, 'the model in "a="'),
        (["--config", "/absent.toml"], 1, "cannot read /absent.toml: No such file"),
        (["a"], 1, "needs vLLM"),
    ],
)
def test_bad_arguments_are_explained(arguments, status, words):
    error = command("serve", *arguments, status=status)
    assert words in error and error.count("\n") == 1


def refusal(*arguments):
    error = command("serve", "--port", "0", *arguments, status=1)
    assert error.count("\n") == 1, error
    return error


def test_what_is_absent_is_refused_at_once(vllm_is_listed, folder):
    assert f"there is no folder {folder}/absent" in refusal(f"{folder}/absent")
    assert "has no config.json" in refusal(folder)
    (folder / "models.toml").write_text("[models.a]\ndevice = 'cuda:99'")
    assert '"a" on cuda:99: this machine has host' in refusal("--config", folder / "models.toml")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in refusal("a", "--port", str(taken.getsockname()[1]))


def test_a_model_that_the_hub_lacks_is_refused_at_once(vllm_is_listed, monkeypatch):
    class EmptyHub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        error = refusal("someone/misspelt")
        hub.shutdown()
    assert "someone/misspelt is not a folder, and Hugging Face has no such model" in error


def test_a_model_that_can_never_fit_is_refused_at_once(vllm_is_listed, folder):
    (folder / "config.json").write_text("{}")
    header = {"weight": {"dtype": "BF16", "shape": [2**15, 2**15], "data_offsets": [0, 2**31]}}
    write_safetensors(folder / "model.safetensors", header)
    write_safetensors(folder / "model.fp16.safetensors", header)  # the same again, so not counted
    expected = '"big" can never fit: its weights take about 2 GiB, and the whole pool on host is 1'
    assert expected in refusal(f"big={folder}")
    assert "about 4 GiB" in refusal(f"big={folder}", "--", "--dtype", "float32")
