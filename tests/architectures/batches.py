"""Padded batches for a model, from the names of its `forward`'s arguments.

An image or a sound can be laid out in several ways, so `recipes` yields each, and the caller keeps one that runs.
"""

import functools
import inspect
import itertools
import re

import torch

from tests.architectures.configs import FIRST_WORD, VOCABULARY, WIDTH

ROWS, LENGTH = 4, 12
MEDIA = {"pixel_values", "pixel_values_videos", "input_features", "input_values"}


def recipes(model, task, errors):
    """Yields functions from a number of rows and a length to keyword arguments, each with entries for each row.

    `errors` is where the caller notes why each has failed.
    """
    names = set(inspect.signature(model.forward).parameters)
    config = model.config
    recipe = functools.partial(_batch, names, config, task)
    for medium, ways in [("image", _images), ("audio", _sounds), ("series", _series)]:
        token = "input_ids" in names and _setting(config, f"{medium}_token_id", f"{medium}_token_index")
        for way in ways(names, config):
            if not token:
                yield functools.partial(recipe, way, None, 0)
                continue
            # Some tokens stand for each image or sound, and an error tells how many.
            for count in (4, 16, 1):
                yield functools.partial(recipe, way, token, count)
            found = re.search(r"tokens: \d+, features:? (\d+)", errors[-1])
            if found and (count := int(found[1]) // ROWS):
                yield functools.partial(recipe, way, token, count // WIDTH or count)
    if "input_ids" in names:
        yield functools.partial(recipe, None, None, 0)


def _batch(names, config, task, way, token, count, rows, length=LENGTH):
    with torch.random.fork_rng():
        torch.manual_seed(length)
        batch = way(rows, 0 if token else length) if way else {}
        if "input_ids" in names:
            ids, mask = _words(rows, count + length), _mask(rows, count + length)
            ids[:, 1 : 1 + count] = token or 0
            pad = (_setting(config, "pad_token_id") or 0) % VOCABULARY
            batch |= {"input_ids": ids.where(mask == 1, pad), "attention_mask": mask}
            batch |= {"qformer_input_ids": _words(rows, 5), "bbox": torch.randint(50, (*ids.shape, 4)).cumsum(-1)}
            if "visual_feats" in names:
                batch |= {"visual_feats": torch.randn(rows, 3, config.visual_feat_dim)}
                batch |= {"visual_pos": torch.rand(rows, 3, 4)}
            if count:
                batch["mm_token_type_ids"] = batch["token_type_ids"] = (ids == token).long()
        if "decoder_input_ids" in names:
            ids, mask = _words(rows, length - 3), _mask(rows, length - 3)
            batch |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
        if task.endswith("CLASSIFICATION"):
            batch["labels"] = torch.arange(rows) % 2
        elif task == "CTC":
            batch["labels"] = _words(rows, 2)
        elif task.endswith(("_LM", "TO_TEXT", "2_SEQ")) and not names.isdisjoint({"input_ids", "decoder_input_ids"}):
            batch["labels"] = ids.where((mask == 1) & (ids >= FIRST_WORD), -100)
    return {name: value for name, value in batch.items() if name in names}


def _words(rows, length):
    return torch.randint(FIRST_WORD, VOCABULARY, (rows, length))


def _mask(rows, length, step=1):
    """The first row is full, and the next ones end sooner."""
    return (torch.arange(length) < length - step * (torch.arange(rows)[:, None] % 4)).long()


def _setting(config, *names, part=None):
    """The first of some fields that is set: in the config of a part, in the model's, or in that of any other part."""
    parts = [x for x in vars(config).values() if hasattr(x, "model_type")]
    first = [x for name, x in vars(config).items() if part and part in name and hasattr(x, "model_type")]
    values = (getattr(owner, name, None) for owner in (*first, config, *parts) for name in names)
    found = next((value for value in values if value is not None), None)
    return found[-1] if isinstance(found, list | tuple) else found


def _images(names, config):
    name = next((name for name in ("pixel_values", "pixel_values_videos") if name in names), None)
    if name is None:
        return
    setting = functools.partial(_setting, config, part="vis")
    channels, patch = setting("num_channels", "in_channels") or 3, setting("patch_size") or 16
    size, frames = setting("image_size") or 64, setting("num_frames") or 2
    area = channels * patch * patch

    def way(shape, merged=False, **others):
        def make(rows, _):
            pixels = torch.randn(rows, *shape)
            given = {key: torch.as_tensor(value)[None].repeat_interleave(rows, 0) for key, value in others.items()}
            given["noise"] = torch.rand(rows, (size // patch) ** 2)
            return {name: pixels.flatten(0, 1) if merged else pixels} | given

        return make

    if "image_grid_thw" in names:
        depth = setting("temporal_patch_size") or 1
        for shape in dict.fromkeys([(depth * area,), (area,), (2 * area,), (channels, patch, patch)]):
            yield way((16, *shape), merged=True, image_grid_thw=[1, 4, 4], image_merge_sizes=2)
    elif "spatial_shapes" in names:
        yield way((20, area), spatial_shapes=[4, 4], pixel_attention_mask=[1] * 16 + [0] * 4)
    elif "image_position_ids" in names:
        side = 2 * (setting("pooling_kernel_size") or 2)
        yield way((side * side, area), image_position_ids=list(itertools.product(range(side), repeat=2)))
    elif "aspect_ratio_ids" in names:
        tiles = setting("max_num_tiles")
        yield way((1, tiles, channels, size, size), aspect_ratio_ids=[1], aspect_ratio_mask=[[1] + [0] * (tiles - 1)])
    else:
        for before in dict.fromkeys([(), (2,), (frames,)]):
            yield way((*before, channels, size, size))
            if "image_sizes" in names:
                yield way((*before, channels, size, size), image_sizes=[size, size])


def _sounds(names, config):
    def way(name, shape, time):
        def make(rows, length):
            """A length of 0 asks for sounds that are all alike in length, as a fixed number of placeholders needs."""
            sizes = shape(length or LENGTH)
            mask = _mask(rows, sizes[time], step=sizes[time] // 12 if length else 0)
            masks = ("attention_mask", "padding_mask", "input_features_mask", "feature_attention_mask")
            return {name: torch.randn(rows, *sizes)} | dict.fromkeys(masks, mask)

        return make

    bins = _setting(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", part="audio")
    bins = bins or _setting(config, "input_dim", "feature_size", "input_size", part="audio") or 80
    if "input_features" in names:
        frames = 2 * (_setting(config, "max_source_positions", part="audio") or 32)
        yield way("input_features", lambda length: (4 * length, bins), 0)
        yield way("input_features", lambda _: (bins, frames), 1)
    if "input_values" in names:
        yield way("input_values", lambda length: (320 * length,), 0)
        yield way("input_values", lambda length: (1, 320 * length), 1)
        yield lambda rows, _: {"input_values": torch.randn(rows, 64, bins)}


def _series(names, config):
    if "past_values" not in names:
        return
    steps = (_setting(config, "context_length") or 32) + max(getattr(config, "lags_sequence", [0]))
    ahead, features = _setting(config, "prediction_length") or 4, _setting(config, "num_time_features") or 0

    def make(extra, rows, _):
        past = torch.randn(rows, steps, *extra)
        batch = {"past_values": past, "past_observed_mask": torch.ones_like(past)}
        if "past_time_features" in names:
            batch["past_time_features"] = torch.randn(rows, steps, features)
            batch["future_time_features"] = torch.randn(rows, ahead, features)
            batch["future_values"] = torch.randn(rows, ahead, *extra)
        return batch | {"freq": torch.zeros(rows, 1, dtype=torch.long), "past_values_padding": torch.zeros_like(past)}

    yield functools.partial(make, ())
    yield functools.partial(make, (_setting(config, "num_input_channels") or 1,))
