"""The manual's examples and links. A "python" block runs as it is, and a "py" block in a test that sets its scene."""

import dataclasses
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import typer

import ringbatch as rb
from ringbatch.cli.app import app
from ringbatch.daemon.config import Config
from ringbatch.transform.recipe import Recipe
from tests.support.helpers import COMMAND, ROOT, blocks, wait_until

COMMANDS = typer.main.get_command(app).commands
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGE_NAME = re.compile(rb"docs/[\w-]+\.md")
FOLDERS = "bench", "consumers", "deploy", "producers", "ringbatch", "ros", "tests"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run_and_their_assertions_hold(page):
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {})


@pytest.mark.parametrize("text", [text for page in PAGES if page != TUTORIAL for text in blocks(page, "toml")])
def test_config_examples_load(tmp_path, text):
    (tmp_path / "example.toml").write_text(text)
    assert list(Config.load(tmp_path / "example.toml").streams) == re.findall(r"^\[streams\.(\w+)\]", text, re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_pages_that_code_and_messages_name_exist():
    files = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file()]
    named = {name.decode() for path in files if path.suffix != ".pyc" for name in PAGE_NAME.findall(path.read_bytes())}
    assert named and named <= {f"docs/{page.name}" for page in PAGES}


def test_the_readmes_detector_and_policy(device):
    detector, observer = blocks(ROOT / "README.md", "py")
    with rb.Server({"streams": {"cam": "float32[3,2,2]", "joints": "float32[2]"}, "device": device}):
        for stream, shape in ("cam", (3, 2, 2)), ("joints", (2,)):
            with rb.Producer("robot", stream) as producer:
                producer.extend(torch.ones(5, *shape), stamps=range(0, 250_000_000, 50_000_000))
                producer.end()
        exec(observer, names := {"rb": rb, "policy": lambda *inputs: [list(each.shape) for each in inputs]})
        exec(detector, found := {"rb": rb, "model": torch.nn.Conv2d(3, 1, 1)})
    assert names["action"] == [[2, 3, 2, 2], [2, 2]] and found["boxes"].shape == (1, 1, 2, 2)


def test_the_camera_guides_model(device):
    model = torch.nn.Conv2d(3, 1, 1)
    with rb.Server({"name": "site", "streams": {"cam": "float32[3,2,2]"}, "device": device}):
        with rb.Producer("site", "cam") as camera:
            camera.push(torch.ones(3, 2, 2))
            camera.end()
        exec(blocks(ROOT / "docs/cameras.md", "py")[0], names := {"rb": rb, "model": model})
        names["consumer"].close()
    assert names["boxes"].shape == (1, 1, 2, 2)


def test_lending_an_image():
    cam = {"spec": "uint8[3,8,8]", "convert": {"resize": "stretch"}}
    with rb.Server({"streams": {"cam": cam}, "device": "cpu"}), rb.Producer("robot", "cam") as producer:
        capture = SimpleNamespace(read=lambda image: image.fill(7))
        exec(blocks(ROOT / "docs/python.md", "py")[0], {"producer": producer, "capture": capture})
        producer.flush()
        assert rb.peek("robot", "cam").tensor.unique().tolist() == [7]


def test_reading_a_recording_without_ringbatch(tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/recording/version_1.mcap", tmp_path / "run.mcap")
    monkeypatch.chdir(tmp_path)
    exec(blocks(ROOT / "docs/recording.md", "py")[-1], names := {})
    assert (names["frame"]["source"], names["array"].shape) == ("top", (2, 3))


def commands_shown(page):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return re.findall(r"^ringbatch (.*)", "".join(text for language, text in fenced if not language), re.M)


@pytest.mark.parametrize("line", [line for page in PAGES for line in commands_shown(page)])
def test_commands_have_the_arguments_and_flags_that_they_are_shown_with(line):
    name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
    assert COMMANDS[name].make_context(name, arguments).params


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} == set(re.findall(r"docs/[\w-]+\.md", PAGES[0].read_text()))


def test_the_table_of_commands_has_every_command_and_flag():
    rows = re.findall(r"^\| `(\w+).*\|.*\|(.*)\|$", (ROOT / "docs/commands.md").read_text(), re.M)
    assert {name: set(re.findall(r"`(--[\w-]+)", flags)) for name, flags in rows} == {
        name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
        for name, command in COMMANDS.items()
    }


def keys_allowed(config):
    """As the refusal of the key "x" lists them."""
    with pytest.raises(rb.ConfigError) as refusal:
        Config.load({"streams": {"cam": "uint8[3,8,8]"}} | config)
    return set(re.findall(r"\w+", str(refusal.value).rpartition("The keys are")[2]))


def test_the_table_of_keys_has_every_key():
    table = (ROOT / "docs/config.md").read_text().partition("## Every key")[2].partition("\n## ")[0]
    top, either, stream, convert, camera, source = (
        set(re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", part, re.M)))) for part in table.split("| **")[1:]
    )
    assert top | either | {"streams", "cameras", "inputs"} == keys_allowed({"x": 0})
    assert stream | either == keys_allowed({"streams": {"cam": {"x": 0}}})
    assert convert == {field.name for field in dataclasses.fields(Recipe)}
    assert camera == keys_allowed({"cameras": {"door": {"x": 0}}})
    assert source == keys_allowed({"inputs": [{"x": 0}]})


def test_the_table_of_status_has_every_key():
    with (
        rb.Server({"streams": {"imu": "float32[3]"}, "history": 1, "device": "cpu"}),
        rb.Producer("robot", "imu") as producer,
        rb.Consumer("robot", "imu") as consumer,
    ):
        producer.push([0, 0, 9.8])
        consumer.get()
        status = rb.status("robot")
    stream = status["streams"]["imu"]
    rows = status, stream, stream["history"], stream["sources"][0], stream["producers"][0], stream["consumers"][0]
    table = "".join(re.findall(r"^\|.*", (ROOT / "docs/monitoring.md").read_text(), re.M))
    assert not set().union(*rows) - set(re.findall(r"`(\w+)`", table))


def wording(output):
    """What stays the same from run to run."""
    return re.findall(r"[A-Za-z]+", re.sub(r"\[.*?\]|[\d.]+ (ms|s|µs)\b", "", output))


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(launch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "120", "PYTHONPATH": str(ROOT)}.items():
        monkeypatch.setenv(name, value)
    for language, text in re.findall(r"^```(toml|py|console)\n(.*?)^```", TUTORIAL.read_text(), re.M | re.S):
        first, _, shown = text.partition("\n")
        if language != "console":
            with open(re.match(r"# ([\w.]+)", first)[1], "a") as file:
                file.write(text)
            continue
        _, program, *arguments = shlex.split(first)
        command = [*{"ringbatch": COMMAND, "python": [sys.executable]}[program], *arguments]
        if arguments[0] == "serve":
            daemon = launch(*command)
            output = "".join(daemon.stdout.readline() for _ in shown.splitlines())
        elif arguments[0] == "camera.py":
            output, _ = "", launch(*command)
            wait_until(lambda name=arguments[1]: frames_from(name) >= 6)
        else:
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        assert wording(output) == wording(shown), first
    assert rb.peek("robot", "small").tensor.shape == (1, 1, 64, 64)


def frames_from(name):
    return sum(row["frames"] for row in rb.status("robot")["streams"]["cam"]["sources"] if row["source"] == name)


def test_the_network_guides_robot_gets_the_models_reply(cleanup):
    server = cleanup.enter_context(rb.Server({"streams": {"cam": "int64[2]"}, "listen": "*", "device": "cpu"}))
    (robot, model), driven = blocks(ROOT / "docs/network.md", "py"), []
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(exec, model, {"rb": rb, "policy": lambda frames: frames.sum(1)})
        robot = robot.replace("tcp://gpu:5555", server.listen[0]).replace("0.2", "30")
        exec(robot + "    producer.end()", {"rb": rb, "camera": [[1, 2], [3, 4]], "drive": driven.append})
        serving.result()
    assert driven == [3, 7]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")], ids=lambda page: page.name)
def test_each_config_says_what_memory_it_takes(tmp_path, page):
    stated = [float(number) for number in re.findall(r"([\d.]+) MB", page.read_text())]
    for text in blocks(page, "toml")[: 1 if page == TUTORIAL else None]:
        (tmp_path / "example.toml").write_text(text)
        streams = Config.load(tmp_path / "example.toml").streams.values()
        megabytes = sum((stream.capacity + stream.hold) * stream.spec.max_bytes for stream in streams) / 1e6
        assert any(number == pytest.approx(megabytes, rel=0.05) for number in stated), megabytes
