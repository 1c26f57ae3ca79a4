"""Quantizes a language model to NVFP4, and compares its text and perplexity before and after.

Needs the `hf` extra. Runs on a GPU where there is one, and otherwise on the CPU.
"""

import argparse
import math
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import cute_kernels as ck


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    add("--text", type=Path, default=Path(__file__).with_name("sample.txt"), help="UTF-8 text for perplexity")
    add("--window", type=int, default=512, help="tokens scored in one pass")
    add("--prompt", default="Why is the sky blue?", help="what to ask the model")
    add("--new-tokens", type=int, default=40, help="length of the answer")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to run")
    add("--save", type=Path, help="a folder for the quantized model, which ck.hf.from_pretrained opens")
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"--text must be a file, got {arguments.text}")
    if arguments.window < 1 or arguments.new_tokens < 1:
        parser.error("--window and --new-tokens must be positive")
    return arguments


@torch.inference_mode()
def perplexity(model, tokens, window):
    """Every token but the first is predicted once, from those before it in its window."""
    loss = 0.0
    windows = list(zip(tokens[:-1].split(window), tokens[1:].split(window), strict=True))
    for inputs, targets in tqdm(windows, desc="Perplexity", leave=False, disable=None):
        logits = model(inputs[None], use_cache=False).logits[0]
        loss += torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))


def answer(model, tokenizer, prompt, new_tokens):
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs.to(model.device), max_new_tokens=new_tokens, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main():
    arguments = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text)["input_ids"], device=arguments.device)
    if len(tokens) < 2:
        raise SystemExit(f"{arguments.text} must hold at least 2 tokens, got {len(tokens)}")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(arguments.device)

    def report(label):
        size = model.get_memory_footprint() / 1e6
        score = perplexity(model, tokens, arguments.window)
        print(f"\n{label}: {size:.0f} MB, perplexity {score:.2f} over {len(tokens) - 1} tokens")
        print(answer(model, tokenizer, arguments.prompt, arguments.new_tokens), flush=True)

    report("bf16")
    ck.nn.quantize_model(model)
    report("NVFP4")
    if arguments.save:
        model.save_pretrained(arguments.save)
        tokenizer.save_pretrained(arguments.save)


if __name__ == "__main__":
    main()
