"""A Llama with random weights, and a tokenizer of 64 words."""

import tokenizers
import transformers


def tiny_model(hidden_size=32, layers=2):
    words = {f"w{n}": n for n in range(64)}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, eos_token="w1", pad_token="w2"
    )
    tokenizer.chat_template = "{% for one in messages %}{{ one.content }} {% endfor %}"
    sizes = {
        "hidden_size": hidden_size,
        "intermediate_size": 2 * hidden_size,
        "num_attention_heads": hidden_size // 16,
    }
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config), tokenizer
