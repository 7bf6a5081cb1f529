"""Importing this lets Inductor generate Triton code although no driver answers, and turns its caches off."""

import torch
import torch._functorch.config as functorch_config
import torch._inductor.config as config
import torch._inductor.runtime.triton_helpers as triton_helpers
import torch._inductor.scheduler
import torch.utils._triton

torch._C._ensureCUDADeviceGuardSet()
torch.utils._triton.has_triton = torch._inductor.scheduler.has_triton = lambda: True
torch.utils._triton.triton_hash_with_backend = lambda: "x"
triton_helpers.set_driver_to_gpu = lambda: None
config.fx_graph_cache = config.shape_padding = config.joint_graph_constant_folding = False
config.triton.autotune_at_compile_time = functorch_config.enable_autograd_cache = False
config.compile_threads = 1
