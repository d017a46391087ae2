"""Small models of the shapes that matter to a planner."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import Net, image


def conv_block(inner, outer, *more):
    layers = nn.Conv2d(inner, outer, 3, padding=1), nn.BatchNorm2d(outer), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, *more)


def chain(*more, depth=8):
    blocks = (conv_block(8, 8, *(make() for make in more)) for _ in range(depth))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1)), image(8, 8, 32, 32)


def residual():
    def body(self, x):
        for block in self.blocks:
            y = block(x)
            y += x
            x = y.relu_()
        return x.mean((2, 3))

    blocks = (conv_block(8, 8, nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)) for _ in range(6))
    return Net(body, blocks=nn.ModuleList(blocks)), image(8, 8, 32, 32)


def unet():
    def body(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return x.mean((2, 3))

    down = nn.ModuleList(conv_block(8, 8, conv_block(8, 8)) for _ in range(3))
    up = nn.ModuleList(conv_block(16, 8, conv_block(8, 8)) for _ in range(3))
    return Net(body, down=down, up=up), image(8, 8, 32, 32)


def densenet():
    def body(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return features[-1].mean((2, 3))

    layers = (
        nn.Sequential(nn.BatchNorm2d(8 * n), nn.ReLU(True), nn.Conv2d(8 * n, 8, 3, padding=1))
        for n in range(1, 9)
    )
    return Net(body, layers=nn.ModuleList(layers)), image(4, 8, 24, 24)


def encoder_decoder():
    def body(self, x):
        memory = x
        for layer in self.encoder:
            memory = layer(memory)
        for layer in self.decoder:
            x = layer(x, memory)
        return x.mean((1, 2))

    options = {"d_model": 32, "nhead": 2, "dim_feedforward": 128, "batch_first": True}
    encoder = nn.ModuleList(nn.TransformerEncoderLayer(**options) for _ in range(3))
    decoder = nn.ModuleList(nn.TransformerDecoderLayer(**options) for _ in range(3))
    return Net(body, encoder=encoder, decoder=decoder), image(16, 48, 32)


def tied():
    def body(self, x):
        for _ in range(12):
            x = x + self.second(F.gelu(self.first(self.norm(x))))
        return x.mean(1)

    members = {"first": nn.Linear(32, 128), "second": nn.Linear(128, 32), "norm": nn.LayerNorm(32)}
    return Net(body, **members), image(1024, 32)


SHAPES = [chain, residual, unet, densenet, encoder_decoder, tied]


def language_model(family="Llama", lora=False, words=6000, **settings):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": words}
    config = getattr(transformers, f"{family}Config")(
        **sizes | settings, use_cache=False, pad_token_id=0, bos_token_id=1, eos_token_id=2
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    return adapted(model) if lora else model


def adapted(model):
    import peft

    settings = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **settings))
