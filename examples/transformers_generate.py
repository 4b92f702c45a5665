"""Quantizes a model inside transformers, continues two prompts in one batch, and saves it.

python examples/transformers_generate.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2-w8a16
"""

import sys

import transformers

import narrowgauge.transformers

name, output = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
model = narrowgauge.transformers.from_pretrained(name, "w8a16", device_map="auto")

prompts = ["The capital of France is", "One, two, three, four, five, six,"]
inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False)
for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
    print(text)

model.save_pretrained(output)
tokenizer.save_pretrained(output)
