"""Direct, unoptimized implementations of the papers' formulas, which tests and benchmarks compare against."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.spatial.distance import directed_hausdorff
from skimage.morphology import thin
from torch import nn


def resize_like(x, reference):
    return F.interpolate(x, reference.shape[2:], mode="bilinear", align_corners=True)


def run_deeplab_decoder(network, low, high, image):
    return resize_like(network.head(network.join(torch.cat([resize_like(high, low), network.low(low)], 1))), image)


def run_fusion_net(network, first, second, image):
    merged = [a + b if network.num_branches == 1 else torch.cat([a, b], 1) for a, b in zip(first, second, strict=True)]
    a = network.inputs[0](merged[0])
    b = resize_like(network.inputs[1](merged[1]), a)
    gate = network.gate(torch.cat([a, b], 1).mean((2, 3)))
    return resize_like(network.head(gate[:, :, None, None] * a + b), image)


def compute_dice_loss(p, t):
    return 1 - (2 * (p * t).sum() + 1) / (p.sum() + t.sum() + 1)


def compute_segmentation_loss(logits, y):
    if logits.shape[1] == 2:
        return compute_dice_loss(logits.softmax(1)[:, 1], y)
    return sum(compute_dice_loss(logits[:, k].sigmoid(), y == k) for k in range(logits.shape[1]))


def compute_proxy_loss(z, a, b, weights=(1, 1, 1)):
    if z.shape[1] == 3:
        return sum(w * compute_dice_loss(z[:, q].sigmoid(), a + b == q) for q, w in enumerate(weights))
    classes = range(z.shape[1] // 2)
    targets = [(a == k) & (b == k) for k in classes] + [(a == k) != (b == k) for k in classes]
    return sum(compute_dice_loss(z[:, q].sigmoid(), target) for q, target in enumerate(targets))


def compute_pairwise_loss(method, batch):
    """Use two branches, which encode each slice of each pair separately."""
    (xi, xj), (yi, yj) = ([batch[name][batch["pairs"][:, side]] for side in (0, 1)] for name in ("image", "label"))
    network = getattr(method.network, "base", method.network)
    first, second = network.encode(xi), network.encode(xj)
    if method.fusion is None:
        return compute_proxy_loss(run_deeplab_decoder(network, first[0] + second[0], first[1] + second[1], xi), yi, yj)
    segmentation = sum(
        compute_segmentation_loss(run_deeplab_decoder(network, *f, xi), y) for f, y in ((first, yi), (second, yj))
    )
    return segmentation + 2 * compute_proxy_loss(run_fusion_net(method.fusion, first, second, xi), yi, yj, (0.1, 1, 1))


def compute_segment_loss(logits, label, ranges, skeleton, fov_mask, mode):
    """Loop over the segments."""
    weights = np.zeros(label.shape)
    for image, (y, ids, centerline) in enumerate(
        zip(label.numpy() > 0, ranges.numpy(), skeleton.numpy() > 0, strict=True)
    ):
        b = (logits[image].softmax(0)[1] >= 0.5).numpy()
        w, thinned = np.where(b & ~y, 2.0, 1.0), thin(b) if mode == "predicted" else None
        for segment in np.unique(ids[ids > 0]):
            in_range = ids == segment
            area, predicted_area, length = y[in_range].sum(), b[in_range].sum(), centerline[in_range].sum()
            if mode == "reference":
                m = abs(predicted_area - area) / area if area else float(predicted_area > 0)
            elif length == 0:
                m = 0
            else:
                predicted_length = thinned[in_range].sum()
                m = abs(
                    (predicted_area / predicted_length if predicted_length > 0.8 * length else 0) - area / length
                ) / (area / length)
            w[in_range] = 1 + min(m, 4)
        weights[image] = w * np.where(y, 0.8, np.where(ids > 0, 0.35, 0.2))
    return (F.cross_entropy(logits, label, reduction="none") * torch.tensor(weights))[fov_mask > 0].mean()


def run_capsule_layer(layer, x):
    """Loop over the input types, and compute the full cosine similarity in every routing iteration."""
    (types, dimension), (output_types, size) = layer.input_shape, layer.output_shape
    weights, biases = layer.votes.weight.chunk(layer.votes.groups), layer.votes.bias.chunk(layer.votes.groups)
    votes = [
        F.conv3d(
            x[:, i * dimension : (i + 1) * dimension],
            weights[i % len(weights)],
            biases[i % len(biases)],
            layer.votes.stride,
            1,
        )
        for i in range(types)
    ]
    votes = torch.stack(votes, 1).unflatten(2, (output_types, size))
    logits = torch.zeros_like(votes[:, :, :, :1])
    for _ in range(layer.num_iterations):
        s = (logits.softmax(2) * votes).sum(1) + layer.bias[:, :, None, None, None]
        logits = logits + F.cosine_similarity(votes, s[:, None], dim=3).unsqueeze(3)
    norm = s.norm(dim=2, keepdim=True)
    return (s * norm / (1 + norm**2)).flatten(1, 2)


def compute_convcaps_loss(method, batch):
    """Follow the paper's layer table, with dilated convolutions, instance norm and a dense reconstruction."""
    network, image, label = method.network, batch["image"], batch["label"]

    def run_block(layer, x, dilation=1):
        weight = layer.conv.weight
        return layer.act(F.instance_norm(F.conv3d(x, weight, None, 1, dilation * (weight.shape[-1] // 2), dilation)))

    f1 = run_block(network.dilated[1], run_block(network.dilated[0], run_block(network.first, image), 2), 2)
    f2 = network.to_half(f1)
    f3 = network.to_quarter(f2)
    u = run_capsule_layer(network.bottleneck[1], run_capsule_layer(network.bottleneck[0], f3))
    x = run_block(network.blocks[0], torch.cat([network.ups[0](u), f3], 1))
    x = run_block(network.blocks[1], torch.cat([network.ups[1](x), f2], 1))
    z = torch.cat([network.last_up(x), f1], 1).movedim(1, -1)

    n = u.unflatten(1, (network.num_classes, -1)).norm(dim=2)
    t = F.interpolate(
        F.one_hot(label, network.num_classes).movedim(-1, 1).to(n.dtype), scale_factor=1 / 8, mode="trilinear"
    )
    margin = (t * F.relu(0.7 - n) ** 2 / 2 + (1 - t) * F.relu(n - 0.3) ** 2 / 4).sum(1).mean()
    error = ((method.reconstruct(z).movedim(-1, 1) - image) ** 2).sum(1) * (label > 0)
    reconstruction = (error.sum((1, 2, 3)) / ((label > 0).sum((1, 2, 3)).to(n.dtype) + 1e-8)).mean()
    return F.cross_entropy(network.classifier(z).movedim(-1, 1), label) + 0.1 * margin + 0.1 * reconstruction


def compute_relation_loss(features):
    half, total = len(features) // 2, 0
    for k in range(half):
        a, b = (features[index].flatten(1).T for index in (k, k + half))
        for query, other in ((a, b), (b, a)):
            target = query + (query @ other.T).softmax(1) @ other
            total = total + F.smooth_l1_loss(query.sigmoid(), target.detach().sigmoid()) / half
    return total


def _split_objects(ids):
    return [ids == value for value in np.unique(ids[ids > 0])]


def _find_match(mask, candidates):
    overlaps = [(mask & other).sum() for other in candidates]
    return int(np.argmax(overlaps)) if any(overlaps) else None


def compute_object_dice_loss(p, instances):
    losses = []
    for probability, ids in zip(p, instances.numpy(), strict=True):
        predictions, targets = (
            _split_objects(ndimage.label(probability.detach() > 0.5, np.ones((3, 3)))[0]),
            _split_objects(ids),
        )

        def compute_soft_dice(s, g, probability=probability):
            return 2 * probability[torch.tensor(s & g)].sum() / (probability[torch.tensor(s)].sum() + g.sum())

        score = probability.sum() * 0 + (not predictions and not targets)
        for sources, candidates in ((predictions, targets), (targets, predictions)):
            for mask in sources:
                if (match_index := _find_match(mask, candidates)) is not None:
                    pair = (
                        (mask, candidates[match_index]) if sources is predictions else (candidates[match_index], mask)
                    )
                    score = score + compute_soft_dice(*pair) * mask.sum() / np.sum(sources) / 2
        losses.append(1 - score)
    return torch.stack(losses).mean()


def compute_object_scores(y_pred, y_true):
    predictions, targets = _split_objects(y_pred), _split_objects(y_true)

    def compute_hausdorff(a, b):
        a, b = np.argwhere(a), np.argwhere(b)
        return max(directed_hausdorff(a, b)[0], directed_hausdorff(b, a)[0])

    dice = distance = 0
    for sources, candidates in ((predictions, targets), (targets, predictions)):
        total = np.sum(sources)
        for mask in sources:
            weight, match_index = mask.sum() / total / 2, _find_match(mask, candidates)
            distance += weight * min(
                compute_hausdorff(mask, other)
                for other in (candidates if match_index is None else [candidates[match_index]])
            )
            if match_index is not None:
                dice += (
                    weight * 2 * (mask & candidates[match_index]).sum() / (mask.sum() + candidates[match_index].sum())
                )
    matches = [
        (match_index, (mask & targets[match_index]).sum() / targets[match_index].sum())
        for mask in predictions
        if (match_index := _find_match(mask, targets)) is not None
    ]
    tp, strict = (
        len({match_index for match_index, fraction in matches if fraction >= 0.5}),
        sum(fraction > 0.5 for _, fraction in matches),
    )
    num_unmatched = len(targets) - len({match_index for match_index, _ in matches})
    return {
        "object_dice": dice,
        "object_f1": 2 * tp / (len(predictions) + len(targets)),
        "object_f1_script": 2 * strict / (strict + len(predictions) + num_unmatched),
        "object_hausdorff": distance,
    }


def compute_cscada_loss(method, batch, progress):
    """Run four full forward passes, each through a network with one domain's plain batch norms."""
    memo = {id(layer): layer for layer in method.student.modules() if not list(layer.children())}
    memo |= {id(layer): layer.norms[0] for layer in method.student.modules() if hasattr(layer, "norms")}
    as_source, as_target = copy.deepcopy(method.student, memo), method.network
    assert any(isinstance(layer, nn.BatchNorm2d) for layer in as_source.modules())

    def run_network(network, images):
        features = network.encoder(images)
        return network.decode(features, images.shape[2:]), method.projection(features[-1])

    def compute_supervised_loss(logits, y):
        p = logits.softmax(1)
        overlaps = [
            2 * (p[:, k] * (y == k)).sum() / (p[:, k].sum() + (y == k).sum() + 1e-5) for k in range(1, p.shape[1])
        ]
        return (F.cross_entropy(logits, y) + 1 - sum(overlaps) / len(overlaps)) / 2

    def exponentiate_similarity(u, v):
        return torch.exp(F.cosine_similarity(u, v) / 0.1)

    source, target, num_labeled = batch["source"], torch.cat([batch["image"], batch["unlabeled"]]), len(batch["image"])
    (source_logits, a), (target_logits, b) = run_network(as_source, source), run_network(as_target, target)
    (_, a_cross_domain), (_, b_cross_domain) = run_network(as_target, source), run_network(as_source, target)
    with torch.no_grad():
        teacher_probs = method.teacher(batch["teacher_view"]).softmax(1)
    consistency = ((target_logits[num_labeled:].softmax(1) - teacher_probs) ** 2).mean()
    sums = [
        (exponentiate_similarity(anchor, a_cross_domain) + exponentiate_similarity(anchor, b_cross_domain)).sum()
        for anchor in (a, b)
    ]
    contrast = (
        sum(-torch.log(exponentiate_similarity(a, b) / (exponentiate_similarity(a, b) + z)).mean() for z in sums) / 2
    )
    labels = compute_supervised_loss(source_logits, batch["source_label"]) + compute_supervised_loss(
        target_logits[:num_labeled], batch["label"]
    )
    return labels / 2 + 0.1 * np.exp(-5 * (1 - progress) ** 2) * consistency + 0.1 * contrast
