"""A small random model with a tokenizer that reads real text."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from tests.checkpoint.models import random_model

STORY = (
    "The river rises in the mountains and flows south through a wide valley, where farmers have grown wheat for "
    "thousands of years. In spring the snow melts, and the water covers the fields. The café by the bridge closes then."
)
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_text_model(folder, adds_bos, positions=48):
    """Returns the model and the tokenizer, as transformers has them."""
    from transformers import PreTrainedTokenizerFast

    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([STORY], trainer)
    if adds_bos:
        bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", chat_template=CHATML)
    model = random_model("Llama", vocab_size=len(tokenizer), eos_token_id=1, max_position_embeddings=positions)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return model, tokenizer
