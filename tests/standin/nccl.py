"""NCCL, over gloo. Its groups take only the device's tensors, and a group of gloo's own only the host's."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from standin.device import note, quietly

_host_groups = []


def _init_process_group(backend, start=dist.init_process_group, **options):
    start("gloo", **options)
    if backend == "gloo":
        _host_groups.append(None)


def _new_group(*arguments, make=dist.new_group, **options):
    group = make(*arguments, **options)
    if options.get("backend") == "gloo":
        _host_groups.append(group)
    return group


def _on_the_device(name, collective):
    def call(*tensors, group=None, async_op=False):
        is_for_the_host = group in _host_groups or None in _host_groups
        assert all(x.is_cpu == is_for_the_host for x in tensors), f"{name}: no backend for this device"
        if is_for_the_host:
            return collective(*tensors, group=group, async_op=async_op)
        assert all(x.is_contiguous() for x in tensors), "Tensors must be contiguous"
        note(name)
        with quietly():
            on_host = [x.cpu() for x in tensors]
            collective(*on_host, group=group)
            tensors[0].fill_(torch.nan)  # until the wait

        def wait():
            with quietly():
                tensors[0].copy_(on_host[0])

        return SimpleNamespace(wait=wait) if async_op else wait()

    return call


dist.init_process_group, dist.new_group = _init_process_group, _new_group
for _name in ("all_reduce", "all_gather_single", "reduce_scatter_single"):
    if hasattr(dist, _name):
        setattr(dist, _name, _on_the_device(_name, getattr(dist, _name)))
