"""Traces two steps of a well-known model into a folder, and prints torch's count for one."""

import sys

import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import flop_counter

NAME, FOLDER = sys.argv[1:]
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
if NAME == "llama":
    config = hf.LlamaConfig(vocab_size=500, num_key_value_heads=2, use_cache=False, **SIZES)
    model, data = hf.LlamaForCausalLM(config), torch.randint(500, (2, 256))
elif NAME == "vit":
    model, data = hf.ViTForImageClassification(hf.ViTConfig(**SIZES)), torch.randn(2, 3, 224, 224)
else:
    model, data = hf.ResNetForImageClassification(hf.ResNetConfig()), torch.randn(2, 3, 96, 96)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)


def step():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        model(data).logits.sum().backward()
    optimizer.step()


# torch has formulas for fused attention, but lists only the GPU's kernels for them.
cpu = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda q, k, v, *_, **__: flop_counter.sdpa_flop_count(q, k, v)
    ),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda grad, q, k, v, *_, **__: flop_counter.sdpa_backward_flop_count(grad, q, k, v)
    ),
}
with flop_counter.FlopCounterMode(display=False, custom_mapping=cpu) as counter:
    step()
schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
save = torch.profiler.tensorboard_trace_handler(FOLDER)
with torch.profiler.profile(schedule=schedule, on_trace_ready=save, record_shapes=True) as profiler:
    for _ in range(3):
        step()
        profiler.step()
print(counter.get_total_flops())
