"""Tiny models that see, with transformers' own processors as their reference."""

import io

import numpy as np
import torch
import transformers
from PIL import Image

from support.tiny import byte_tokenizer, perturb, text_config

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ENCODER = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4, "initializer_range": 0.1}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}


def picture(seed=0, size=(50, 38)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels)


def file_bytes(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def chat_about(*images, text="What is this?"):
    parts = [{"type": "image", "image": each} for each in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def save_seeing(folder, model_type, dtype=torch.float32):
    """Returns the model and its processor."""
    torch.manual_seed(0)
    config, processor = (_smolvlm if model_type == "idefics3" else _qwen)(model_type)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    perturb(model, 0)
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.float(), processor


@torch.no_grad()
def greedy_tokens(model, processor, chat, count):
    """Returns the prompt and the answer. Each pass is uncached."""
    images = [part["image"] for turn in chat for part in turn["content"] if "image" in part]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=images, return_tensors="pt")
    prompt, answer = inputs.input_ids[0].tolist(), []
    for _ in range(count):
        answer.append(int(model(**inputs, use_cache=False).logits[0, -1].argmax()))
        for name, value in (
            ("input_ids", answer[-1]),
            ("attention_mask", 1),
            ("mm_token_type_ids", 0),
        ):
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], torch.tensor([[value]])], dim=1)
        model.model.rope_deltas = None  # or Qwen's would take the next pass for a cached one
    return prompt, answer


def _smolvlm(model_type):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    more = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    vision = _ENCODER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config("llama") | {"model_type": "llama"},
        vision_config=vision,
        image_token_id=259,
        scale_factor=2,
        pad_token_id=None,
    )
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    pictures = _on_pillow("Idefics3ImageProcessor")(**sizes, **_COLOURS)
    template = _TEMPLATE.replace("IMAGE", "<image>")
    return config, transformers.Idefics3Processor(pictures, byte_tokenizer(more=more), 4, template)


def _qwen(model_type):
    more = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    vision = _ENCODER | {
        "patch_size": 6,
        "depth": 2,
        "num_heads": 2,
        "out_hidden_size": 128,
        "num_position_embeddings": 25,
    }
    names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config(f"{model_type}_text"),
        vision_config=vision,
        **dict(zip(names, range(259, 263), strict=True)),
    )
    size = {"shortest_edge": 576, "longest_edge": 1600}
    pictures = _on_pillow("Qwen2VLImageProcessor")(size=size, patch_size=6, **_COLOURS)
    template = _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    videos = transformers.Qwen3VLVideoProcessor()
    return config, transformers.Qwen3VLProcessor(
        pictures, byte_tokenizer(more=more), videos, template
    )


def _on_pillow(name):
    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
