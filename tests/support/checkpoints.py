"""Tiny random checkpoints, made on the spot."""

import json
from pathlib import Path
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from control_plane.export import install, worker

CORPUS = [
    "the bus waits at the stop until it is full and then it leaves for the town",
    "riders who come late wait for the next one while the driver reads a map",
    "a long gap makes each bus fuller but every rider later than before",
] * 20
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}<s>tool: {{ tool | tojson }}</s>{% endfor %}"
    "{% for message in messages %}<s>{{ message.role }}: {% generation %}{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{% endgeneration %}</s>{% endfor %}<s>assistant:"
)


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS + [line.partition(" ")[2] for line in CORPUS], trainer)
    return tokenizer


def save_llama(folder, seed=0, architecture=transformers.LlamaForCausalLM, **overrides):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        # Large enough that attention matters, and that no two logits nearly tie.
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    torch.manual_seed(seed)
    model = architecture(architecture.config_class(**settings | overrides))
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_bert(folder, architecture=transformers.BertModel, **overrides):
    words = sorted({word for line in CORPUS for word in line.split()})
    vocabulary = {
        token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    }
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        unk_token="[UNK]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )
    config = architecture.config_class(
        vocab_size=len(vocabulary),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=48,
        max_position_embeddings=256,
        initializer_range=0.2,
        **overrides,
    )
    torch.manual_seed(0)
    architecture(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_reranker(folder):
    return save_bert(folder, transformers.BertForSequenceClassification, num_labels=1)


def save_whisper(folder, multilingual=True, window_s=30):
    specials = ["endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe", "notimestamps"]
    backend = byte_level_tokenizer()
    backend.add_special_tokens([f"<|{name}|>" for name in specials])
    ids = {name: backend.token_to_id(f"<|{name}|>") for name in specials}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        vocab_size=backend.get_vocab_size(),
        d_model=32,
        max_source_positions=50 * window_s,
        max_target_positions=64,
        init_std=0.5,
        # Tied to random embeddings, the head would repeat its last token.
        tie_word_embeddings=False,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **tokens,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    # The end takes the place of a token that the model picks now and then, so that answers differ in length.
    head, end = model.proj_out.weight.data, ids["endoftext"]
    head[[end, end - 10]] = head[[end - 10, end]]
    languages = {
        "lang_to_id": {f"<|{name}|>": ids[name] for name in ("en", "de", "fr")},
        "task_to_id": {name: ids[name] for name in ("translate", "transcribe")},
    }
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=multilingual,
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=[*range(ids["endoftext"] - 16), *(ids[name] for name in specials[1:])],
        begin_suppress_tokens=[*range(ids["endoftext"] - 6, ids["endoftext"] + 1)],
        **tokens | (languages if multilingual else {}),
    )
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=window_s).save_pretrained(folder)
    return folder


def save_resnet(folder, labels=("bus", "tram", "night\nferry", "vélo", "taxi")):
    config = transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[1, 1],
        layer_type="basic",
        id2label=dict(enumerate(labels)),
    )
    torch.manual_seed(0)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 32, "width": 24}}))
    return folder


def export_here(repository, model, checkpoint, precision="fp32"):
    """`export_model` without a process of its own, which would spend most of its time importing torch."""

    def run(source, folder, precision, kind=None):
        return worker.export(source, Path(folder), kind, precision)

    with mock.patch.object(install, "_run_worker", run):
        install.export_model(repository, model, str(checkpoint), print, precision)


class ReferenceLlm:
    def __init__(self, checkpoint):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)

    def greedy(self, prompt, count):
        """Token ids, past any end-of-sequence token."""
        ids = torch.tensor([self.tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt])
        cache, generated = None, []
        with torch.no_grad():
            for _ in range(count):
                result = self.model(ids, past_key_values=cache, use_cache=True)
                ids, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
                generated.append(ids.item())
        return generated

    def text(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=True)


def reference_embeddings(checkpoint, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModel.from_pretrained(checkpoint)
    with torch.no_grad():
        means = [
            model(torch.tensor([tokenizer(text).input_ids])).last_hidden_state[0].mean(0) for text in texts
        ]
    return torch.nn.functional.normalize(torch.stack(means), dim=1).numpy()


def reference_scores(checkpoint, pairs, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint)
    with torch.no_grad():
        return [model(**tokenizer(*pair, return_tensors="pt", **options)).logits.item() for pair in pairs]


def reference_logits(checkpoint, images):
    model = transformers.AutoModelForImageClassification.from_pretrained(checkpoint)
    with torch.no_grad():
        return model(torch.from_numpy(images)).logits.numpy()


class ReferenceWhisper:
    def __init__(self, checkpoint):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint)

    def ids(self, samples, **options):
        """Of the answer to one window of 16 kHz samples."""
        features = self.extractor(samples, sampling_rate=16_000, return_tensors="pt").input_features
        if self.model.generation_config.is_multilingual:
            options["task"] = "transcribe"
        room = self.model.config.max_target_positions - (4 if "task" in options else 2)
        options.setdefault("max_new_tokens", room)
        return self.model.generate(features, **options)[0].tolist()

    def text(self, *chunks, **options):
        answers = [self.ids(chunk, **options) for chunk in chunks]
        return "".join(self.tokenizer.decode(ids, skip_special_tokens=True) for ids in answers).strip()
