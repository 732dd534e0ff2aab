"""The examples, at small sizes and with nothing downloaded."""

import json

import numpy as np
import pytest
from oracle import agree

import rlx
from examples import gpt2

WIDTH, DEPTH, VOCABULARY = 128, 2, 96


@pytest.fixture(scope="module")
def weights():
    return gpt2.seeded_weights(WIDTH, DEPTH, VOCABULARY, context=32)


@pytest.fixture
def checkpoint(weights, tmp_path):
    """A folder as Hugging Face lays one out, with a tokenizer whose words are w0, w1, ..."""
    save_file = pytest.importorskip("safetensors.numpy").save_file
    tokenizers = pytest.importorskip("tokenizers")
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


def test_gpt2_runs_a_checkpoint_from_a_folder(weights, checkpoint, capsys):
    assert gpt2.main(["--model", checkpoint, "--prompt", "w3 w1 w4", "--device", "cpu"]) == 0
    tokens = [3, 1, 4, *gpt2.generate(weights, np.array([3, 1, 4]), 20)]
    printed = capsys.readouterr().out
    assert printed.startswith(" ".join(f"w{token}" for token in tokens))
    assert "20 of 20" in printed and "Speed-up" in printed


def test_gpt2_refuses_more_tokens_than_the_context_holds(checkpoint, capsys):
    with pytest.raises(SystemExit):
        gpt2.main(["--model", checkpoint, "--prompt", "w3", "--tokens", "32"])
    assert "32 tokens in all" in capsys.readouterr().err


def test_digits_are_learnt(device, capsys):
    if device == "emulator":
        pytest.skip("a whole training run takes minutes in Triton's interpreter")
    pytest.importorskip("sklearn")
    from examples import train_digits

    assert train_digits.main(["--device", device]) == 0
    assert "Held-out accuracy" in capsys.readouterr().out
