"""What `eval` and `generate` do with a loaded model, against transformers on the same weights.

python -m benchmarks.inference [--layers N] [--rounds N] [--threads N]

The model has the shape of SmolLM2-135M and random weights. Both sides compute in FP32 on a CPU, and in BF16 on a GPU.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
from functools import partial

import numpy as np
import torch

import megafp8
from benchmarks.turns import Contestant, Step, spread, take_turns
from megafp8.config import TokenizerConfig
from megafp8.inference.generation import Prompt, answers
from megafp8.inference.scoring import Window, scores
from megafp8.tokenizer.tokenizers import build_tokenizer

VOCABULARY, POSITIONS = 49152, 8192
SHAPE = dict(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3)
WINDOWS, SEQ_LENGTH = 2, 512  # All of one length, so that transformers has no padding to pay for.
PROMPT_TOKENS, NEW_TOKENS, PROMPTS = 32, 32, 8
GOAL = 1.0


def ids(rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(VOCABULARY, size=(rows, length))


def dtype_on(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def ours(case: str, folder: str, device: torch.device) -> Step:
    """A step returns the loss, or the mean of the ids that were generated."""
    model = megafp8.load_model(folder, dtype_on(device)).to(device)
    network = model.network()
    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCABULARY + 1))

    def loss() -> float:
        windows = [Window(row, SEQ_LENGTH) for row in ids(WINDOWS, SEQ_LENGTH + 1)]
        found = scores(network, windows, batch_size=None, advance=lambda count: None)
        return -statistics.fmean(score.log_probability for score in found) / SEQ_LENGTH

    def one() -> float:
        tokens = model.sample(ids(1, PROMPT_TOKENS)[0].tolist(), temperature=0, top_k=0, ids=VOCABULARY, seed=0)
        return statistics.fmean(itertools.islice(tokens, NEW_TOKENS))

    def batch() -> float:
        prompts = [Prompt(row, NEW_TOKENS) for row in ids(PROMPTS, PROMPT_TOKENS).tolist()]
        return float(np.mean(answers(network, tokenizer, prompts, POSITIONS, PROMPTS, advance=lambda count: None)))

    return {"loss": loss, "one": one, "batch": batch}[case]


def theirs(case: str, folder: str, device: torch.device) -> Step:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype_on(device)).to(device)

    @torch.inference_mode()
    def loss() -> float:
        tokens = torch.from_numpy(ids(WINDOWS, SEQ_LENGTH + 1)).to(device)
        logits = model(tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten()).item()

    @torch.inference_mode()
    def generate(rows: int) -> float:
        prompts = torch.from_numpy(ids(rows, PROMPT_TOKENS)).to(device)
        tokens = model.generate(prompts, max_new_tokens=NEW_TOKENS, do_sample=False)
        return tokens[:, PROMPT_TOKENS:].double().mean().item()

    return {"loss": loss, "one": partial(generate, 1), "batch": partial(generate, PROMPTS)}[case]


def save_model(folder: str, layers: int) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    sizes = dict(vocab_size=VOCABULARY, max_position_embeddings=POSITIONS, num_hidden_layers=layers)
    config = transformers.LlamaConfig(**SHAPE, **sizes, tie_word_embeddings=True, eos_token_id=None)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    cases = {
        "loss": (f"loss of {WINDOWS} x {SEQ_LENGTH} tokens", WINDOWS * SEQ_LENGTH),
        "one": (f"{NEW_TOKENS} new tokens, 1 prompt", NEW_TOKENS),
        "batch": (f"{NEW_TOKENS} new tokens, {PROMPTS} prompts", NEW_TOKENS * PROMPTS),
    }
    on_gpu = torch.cuda.is_available()
    print(f"{torch.cuda.get_device_name()}, BF16" if on_gpu else f"CPU, FP32, {options.threads} threads")
    print(f"{'':26}{'tokens/s':>10}{'transformers':>14}  ratio, for a goal of {GOAL}")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, options.layers)
        for case, (label, tokens) in cases.items():
            contestants = {side.__name__: Contestant(partial(side, case, folder)) for side in (ours, theirs)}
            own, peer = take_turns(contestants, options.rounds, options.threads, warmups=1).values()
            speeds = [tokens / statistics.median(result.seconds) for result in (own, peer)]
            print(f"{label:26}{speeds[0]:10,.1f}{speeds[1]:14,.1f}  {spread(own.speed_over(peer))}", flush=True)
            missed |= statistics.median(own.speed_over(peer)) < GOAL
            if not on_gpu and abs(own.loss - peer.loss) > 1e-4:  # In BF16, near ties fall either way.
                sys.exit(f"The results differ: {own.loss} here, and {peer.loss} in transformers.")
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
