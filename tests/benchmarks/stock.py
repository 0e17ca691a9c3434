"""The peer for training speed: MONAI's stock components, with leanseg's network, batch and augmentations."""

import copy
import math
import os
import time

import torch
from ignite.engine import Events
from monai import transforms as T
from monai.data import CacheDataset, DataLoader
from monai.engines import SupervisedTrainer
from monai.losses import DiceCELoss

from leanseg.data.planning.preprocessing import stack_context_slices

KEYS = ("image", "label")


def iterate_items(sampler):
    """The cases as the dataset cache has resampled them. In 2D, each slice is an item."""
    for case in sampler.cases:
        image, label = case.image.float().cpu(), case.targets["label"].float().cpu()
        if sampler.plan.spatial_dims == 3:
            yield {"image": image, "label": label[None]}
        else:
            stacks = stack_context_slices(image, torch.arange(len(label)), sampler.plan.context)
            yield from ({"image": a, "label": b[None]} for a, b in zip(stacks, label, strict=True))


def build_transforms(augment, plan):
    dims, patch = plan.spatial_dims, plan.patch
    angles = [math.radians(angle) for angle in (augment.rotate, augment.tilt, augment.tilt)[: 2 * dims - 3]]
    options = {"prob": 1, "spatial_size": patch, "mode": ("bilinear", "nearest"), "padding_mode": augment.padding}
    options |= {"rotate_range": angles, "scale_range": [augment.zoom[1] - 1] * dims}
    if not augment.elastic:
        geometry = T.RandAffined(KEYS, cache_grid=True, **options)
    elif dims == 2:
        geometry = T.Rand2DElasticd(KEYS, spacing=patch[0] // 4, magnitude_range=(0, 1), **options)
    else:
        geometry = T.Rand3DElasticd(KEYS, sigma_range=(3, 4), magnitude_range=(10, 40), **options)
    chain = [
        T.RandSpatialCropd(KEYS, [round(1.4 * side) for side in patch]),
        geometry,
        plan.pictures and T.RandFlipd(KEYS, 0.5, 0),
        augment.gamma and T.RandAdjustContrastd("image", 1, (math.exp(-augment.gamma), math.exp(augment.gamma))),
        augment.shading and T.RandBiasFieldd("image", coeff_range=(0, augment.shading), prob=1),
        augment.sharpness and T.RandGaussianSmoothd("image", prob=0.5),
        T.RandScaleIntensityd("image", augment.contrast, 1, channel_wise=bool(augment.colour)),
        T.RandShiftIntensityd("image", augment.brightness, prob=1),
        augment.noise and T.RandGaussianNoised("image", 0.5, std=augment.noise),
    ]
    return T.Compose([transform for transform in chain if transform])


def time_step(method, batch_size, steps):
    """Workers load the batches for a GPU. On a CPU they would only take cores from the network."""
    sampler, warmup_steps = method.labeled, 5
    device, data = sampler.device, list(iterate_items(sampler))
    network = copy.deepcopy(method.network).to(memory_format=torch.contiguous_format)
    dataset = CacheDataset(data, build_transforms(sampler.augment, sampler.plan), progress=False, copy_cache=False)
    workers = min(8, os.cpu_count() - 1) if device.type == "cuda" else 0
    order = torch.utils.data.RandomSampler(dataset, True, batch_size * (warmup_steps + steps))
    trainer = SupervisedTrainer(
        device,
        1,
        DataLoader(dataset, workers, batch_size=batch_size, sampler=order, pin_memory=bool(workers)),
        network,
        torch.optim.AdamW(network.parameters()),
        DiceCELoss(to_onehot_y=True, softmax=True),
        amp=device.type == "cuda",
        decollate=False,
    )
    ends = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: ends.append(time.perf_counter()))
    trainer.run()
    return (ends[-1] - ends[warmup_steps - 1]) / steps
