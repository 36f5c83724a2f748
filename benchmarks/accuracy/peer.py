"""The peer: XGrammar in `model.generate`, greedy, with free strings and a plain prompt."""

import json

import xgrammar

BATCH, LIMIT = 16, 200
ABSENT = "Copy each value exactly from the text. Use null, or an empty list, for what the text does not mention."

# Each gives the system message and the user's, from the list of fields and the text.
PROMPTS = {
    "fields-first": lambda fields, text: (f"Extract these fields as JSON.\n{fields}\n{ABSENT}", f"Text: {text}"),
    "text-first": lambda fields, text: ("", f"Text: {text}\n\nExtract these fields as JSON.\n{fields}\n{ABSENT}"),
    "bare": lambda fields, text: (f"Extract these fields from the user's text, as JSON.\n{fields}", f"Text: {text}"),
}
BEST = "bare"  # on the tuning halves


def chat(schema, prompt, examples, text):
    fields = "\n".join(f"- {key}: {inner.get('description', key)}" for key, inner in schema["properties"].items())
    system, question = PROMPTS[prompt](fields, text)
    messages = [{"role": "system", "content": system}] if system else []
    for example, answer in examples:
        messages.append({"role": "user", "content": PROMPTS[prompt](fields, example)[1]})
        messages.append({"role": "assistant", "content": json.dumps(answer, ensure_ascii=False)})
    return [*messages, {"role": "user", "content": question}]


def extract(model, tokenizer, texts, schema, examples, prompt):
    """A record for each text, or None where the output is not whole JSON. XGrammar ignores `x-quote`."""
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    grammar, records = xgrammar.GrammarCompiler(info).compile_json_schema(schema), {}
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))  # so that little is padded
    for first in range(0, len(order), BATCH):
        batch = order[first : first + BATCH]
        chats = [chat(schema, prompt, examples, texts[index]) for index in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        processors = [xgrammar.contrib.hf.LogitsProcessor(grammar)]
        output = model.generate(**inputs.to(model.device), logits_processor=processors, max_new_tokens=LIMIT)
        answers = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        records |= dict(zip(batch, map(_parsed, answers), strict=True))
    return [records[index] for index in range(len(texts))]


def _parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return None
