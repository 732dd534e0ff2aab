"""The course, at small sizes. Each lesson asserts its own claims. Only lesson 10 downloads."""

import json
import re
import runpy
import socket
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from oracle import agree

import rlx
from examples import gpt2_model as gpt2

EXAMPLES = Path(gpt2.__file__).parent
WIDTH, DEPTH, VOCABULARY = 128, 2, 96
#: The interpreters take minutes over most lessons.
on_hardware = pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def importable_in_other_processes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent))


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Run a lesson as `python` would, in an empty folder, and return what it printed."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run(lesson, *options, device="cpu"):
        monkeypatch.setenv("RLX_DEVICE", device)
        monkeypatch.setattr(sys, "argv", [lesson, *options])
        runpy.run_path(str(EXAMPLES / f"{lesson}.py"), run_name="__main__")
        return "".join(capsys.readouterr())

    return run


def test_the_readme_lists_every_lesson_in_order():
    listed = re.findall(r"\]\((\d\d_\w+\.py)\)", (EXAMPLES / "README.md").read_text())
    assert listed == sorted(path.name for path in EXAMPLES.glob("[0-9]*.py"))


@on_hardware
@pytest.mark.parametrize(
    ("lesson", "expected"),
    [
        ("01_first_steps", "Mean temperature: 16.33"),
        ("02_control_flow", r"ValueError: -5 is not positive.*in countdown.*Hint"),
        ("03_gradients", "At 39.2 degrees"),
        ("04_fit_ode", r"and [1-9]\d* rejected"),
        ("05_training", "Held-out accuracy"),
        ("07_vmap", "60 times as fast"),
        ("19_parallel_loops", r"line 22 is parallel.*line 38 is serial.*py:39 writes.*`signal`"),
        ("14_debugging", r"shares \* surprises.*log2.*float64.*running"),
        ("15_saving", "26 years"),
        ("17_solve_ivp", r"took \d+ gradients"),
        ("18_open_world", r"sweep 40.*the same.*savetxt"),
    ],
)
@pytest.mark.native
def test_a_lesson_without_options(run, lesson, expected, device):
    assert re.search(expected, run(lesson, device=device), re.DOTALL)


def test_the_solver_agrees_with_scipys_and_its_gradient_with_differences(monkeypatch):
    fit_ode = import_module("examples.04_fit_ode")
    monkeypatch.setattr(fit_ode, "TIMES", fit_ode.TIMES[:2])
    monkeypatch.setattr(fit_ode, "NOISE", 0.0)
    counts, x = fit_ode.noisy_counts(), np.log(fit_ode.FIRST_GUESS)
    np.testing.assert_allclose(fit_ode.solve(fit_ode.TRUE_RATES)[0], counts, rtol=1e-4)
    loss = fit_ode.loss
    differences = [(loss(x + h, counts) - loss(x - h, counts)) / 2e-6 for h in 1e-6 * np.eye(4)]
    gradient = rlx.grad(rlx.jit(loss, device="reference"))(x, counts)
    np.testing.assert_allclose(gradient, differences, atol=1e-5)


@on_hardware
def test_the_gpt_learns_and_its_loss_is_plotted(run, device):
    options = ["--width", "32", "--depth", "1", "--steps", "200", "--plot", "loss.png"]
    assert "200/200" in run("06_train_gpt", *options, device=device)
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def test_a_step_of_adamw_updates_the_device_arrays_in_place():
    train_gpt = import_module("examples.06_train_gpt")
    rng = np.random.default_rng(0)
    first = train_gpt.initial_weights(rng, vocabulary=7, width=32, depth=1)
    passages = rng.integers(7, size=(2, train_gpt.CONTEXT + 1))
    zeros = [rlx.tree.map(np.zeros_like, first) for _ in range(2)]
    weights, means, squares = rlx.device_put((first, *zeros), "reference")
    weight, mean = weights["tokens"], means["tokens"]
    rlx.jit(train_gpt.train_step)(weights, means, squares, passages, 1, 0.01)
    gradient = np.asarray(mean) / (1 - train_gpt.MEAN_DECAY)
    decayed = first["tokens"] * (1 - 0.01 * train_gpt.WEIGHT_DECAY)
    assert gradient.all()
    np.testing.assert_allclose(
        weight, decayed - 0.01 * gradient / (abs(gradient) + 1e-8), atol=1e-6
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", "0"], "positive"),
        (["--text", "absent"], "no file"),
        (["--text", "short"], "least"),
    ],
)
def test_the_gpt_refuses_bad_options(run, options, message, capsys):
    Path("short").write_text("Too short to learn from.")
    with pytest.raises(SystemExit):
        run("06_train_gpt", *options)
    assert message in capsys.readouterr().err


@pytest.fixture(scope="module")
def weights():
    return gpt2.seeded_weights(WIDTH, DEPTH, VOCABULARY, context=32)


@pytest.fixture
def checkpoint(weights, tmp_path):
    """A folder as Hugging Face lays one out, with a tokenizer whose words are w0, w1, ..."""
    save_file = pytest.importorskip("safetensors.numpy").save_file
    tokenizers = pytest.importorskip("tokenizers", minversion="1")
    layers = {"ln_f": weights["ln_f"]}
    for i, block in enumerate(weights["blocks"]):
        layers |= {f"h.{i}.{name}": layer for name, layer in block.items()}
    tensors = {"wte.weight": weights["tokens"], "wpe.weight": weights["positions"]}
    for name, (weight, bias) in layers.items():
        tensors |= {f"{name}.weight": weight, f"{name}.bias": bias}
    save_file({f"transformer.{k}": v for k, v in tensors.items()}, tmp_path / "model.safetensors")
    config = {"n_embd": WIDTH, "n_head": WIDTH // gpt2.HEAD_SIZE, "n_layer": DEPTH}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = {f"w{i}": i for i in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return str(tmp_path)


def test_the_cache_gives_what_recomputing_everything_does(weights):
    prompt = np.array([3, 1, 4])
    tokens = gpt2.generate(weights, prompt, 12)
    assert len(set(tokens)) > 3
    for count, token in enumerate(tokens):
        assert gpt2.generate(weights, np.append(prompt, tokens[:count]), 1) == [token]


def test_gpt2_generates_numpys_tokens(device):
    weights = gpt2.seeded_weights(WIDTH, 1, VOCABULARY, context=32)
    count = 3 if device == "emulator" else 20  # Triton's interpreter takes a second a token.
    agree(gpt2.generate, (weights, np.array([3, 1, 4]), count), device=device)


def test_the_token_loop_stays_a_loop(weights):
    def operations(count):
        compiled = rlx.jit(gpt2.generate, device="reference", static="count")
        return compiled.trace(weights, np.array([3, 1, 4]), count).op_counts()

    assert operations(20)["while"] == 1
    assert operations(20)["matmul"] == operations(29)["matmul"]


def test_gpt2_runs_a_checkpoint_from_a_folder(run, weights, checkpoint):
    printed = run("08_gpt2", "--model", checkpoint, "--prompt", "w3 w1 w4")
    tokens = [3, 1, 4, *gpt2.generate(weights, np.array([3, 1, 4]), 20)]
    assert printed.startswith(" ".join(f"w{token}" for token in tokens))
    assert "20 of 20" in printed and "Speed-up" in printed


def test_gpt2_refuses_more_tokens_than_the_context_holds(run, checkpoint, capsys):
    with pytest.raises(SystemExit):
        run("08_gpt2", "--model", checkpoint, "--prompt", "w3", "--tokens", "32")
    assert "32 tokens in all" in capsys.readouterr().err


@on_hardware
def test_gpt2_runs_with_small_weights(run, checkpoint, device):
    printed = run("09_gpt2_fast", "--model", checkpoint, "--prompt", "w3 w1 w4", device=device)
    sizes = re.findall(r"^(\w+): ([\d.]+) MB", printed, re.MULTILINE)
    assert sizes == [("float32", "1.7"), ("float16", "0.8"), ("int8", "0.5")]


@on_hardware
def test_sentences_are_found_by_their_meaning(run, device):
    offline = pytest.importorskip("huggingface_hub.errors").LocalEntryNotFoundError
    try:
        printed = run("10_sentence_embeddings", "How do I get to France?", device=device)
    except offline:
        pytest.skip("the model cannot be downloaded")
    assert "Lyon" in printed.splitlines()[1]


@on_hardware
def test_a_lens_is_designed_and_drawn(run, device):
    assert "times as bright" in run("11_simulation", "--rounds", "15", device=device)
    assert Path("lens.png").read_bytes().startswith(b"\x89PNG")


def test_the_tour_of_graphs(run, device):
    assert f"Ran on {device}" in run("12_graphs", "--svg", "arena.svg", device=device)
    assert Path("arena.svg").read_text().startswith("<svg")


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_the_kernels_are_shown(run, device):
    assert "@triton.jit" in run("13_kernels", device=device)
    assert "hidden @ second" in re.sub("<.*?>", "", Path("kernels.html").read_text())


@pytest.mark.parametrize("count", [1, 2])
def test_training_is_spread_over_devices_and_processes(count, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("RLX_DEVICE", "cpu")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = EXAMPLES / "16_several_devices.py"
    command = [sys.executable, script, f"--processes={count}", f"--coordinator={address}"]
    processes = [
        subprocess.Popen([*command, f"--rank={rank}"], stdout=subprocess.PIPE, text=True)
        for rank in range(count)
    ]
    try:
        for process in processes:
            assert f"On {4 * count} devices as on one" in process.communicate(timeout=600)[0]
    finally:
        for process in processes:
            process.kill()
