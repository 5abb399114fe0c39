"""The baseline for `fedids score`: the same features and MLP, as one would write them in pandas and PyTorch.

Run by benchmarks.detect_speed as: python -m benchmarks.detect_pandas MODEL LOG OUT. Prints the seconds taken.
"""

import sys
import time

import numpy as np
import pandas as pd
import polars as pl
import torch

from fedids.features.inputs import encode
from fedids.flows.formats.zeek import TCP_STATES
from fedids.models.file import load_model

COMMON = {
    "id.resp_p": "dst_port",
    "orig_pkts": "src_packets",
    "resp_pkts": "dst_packets",
    "orig_ip_bytes": "src_bytes",
    "resp_ip_bytes": "dst_bytes",
}
OWN = ("service", "conn_state", "history", "orig_bytes", "resp_bytes", "missed_bytes")


def windowed(subject, window, **flags):
    """Running counts in each row's window, and those of the window before as they stood when it arrived."""
    key = (subject.astype(np.int64) << 32) + window
    now = pd.DataFrame({"flows": np.ones(len(key), np.int32), **flags}).groupby(key, sort=False).cumsum()
    rows = pd.DataFrame({"row": np.arange(len(key)), "key": key})
    before = pd.merge_asof(rows.assign(key=key - 1), rows.join(now), on="row", by="key")
    return now, before[now.columns].fillna(0)


def host_context(flows):
    def ids(*columns):
        return flows.groupby(list(columns), sort=False).ngroup().to_numpy()

    start, src, dst = flows["ts"], "id.orig_h", "id.resp_h"
    minute, hour = (start // 60).to_numpy(np.int64), (start // 3600).to_numpy(np.int64)
    failed, source = flows["state"].isin(["unanswered", "rejected"]).to_numpy(), ids(src)
    service = ids(src, dst, "dst_port")
    gap = start.groupby(service, sort=False).diff().abs().where(lambda gap: gap <= 86400)
    by_service = gap.groupby(service, sort=False)
    gaps = np.stack([gap, by_service.shift(1), by_service.shift(2)])
    pair, port = windowed(ids(src, dst), minute), windowed(ids(src, "dst_port"), minute)
    new_pair = pair[0]["flows"] == 1
    sent = windowed(source, minute, failed=failed, hosts=new_pair, ports=port[0]["flows"] == 1)
    received = windowed(ids(dst), minute, failed=failed, sources=new_pair)
    flows["host.pair_gap"] = gap
    flows["host.pair_regularity"] = gaps.min(axis=0) / np.maximum(gaps.max(axis=0), 1e-6)
    flows["host.src_new"] = np.maximum(*windowed(source, hour, new=~(gap <= 3600)))["new"]
    for prefix, (now, before) in {"src": sent, "dst": received, "pair": pair, "port": port}.items():
        for name, counts in np.maximum(now, before).items():
            share = name == "failed" and (now[name] + before[name]) / (now["flows"] + before["flows"])
            flows[f"host.{prefix}_{name}"] = share if name == "failed" else counts


def read_zeek(path):
    with open(path) as file:  # noqa: PTH123
        names = next(line for line in file if line.startswith("#fields")).split()[1:]
    texts = dict.fromkeys(["id.orig_h", "id.resp_h", "proto", "service", "conn_state", "history"], "category")
    wanted = {"ts", "duration", *texts, *COMMON, *OWN}
    flows = pd.read_csv(path, sep="\t", comment="#", names=names, usecols=wanted, dtype=texts, na_values="-")
    for side in ("orig", "resp"):
        flows[f"{side}_bytes"] = flows[f"{side}_bytes"].where(
            flows[f"{side}_bytes"] <= flows[f"{side}_ip_bytes"]
        )
    flows["protocol"] = flows["proto"].map({"tcp": 6, "udp": 17, "icmp": 1})
    state = flows["conn_state"].map(TCP_STATES).where(flows["proto"] == "tcp", "closed")
    flows["state"] = state.where(flows["resp_pkts"] > 0, "unanswered").astype("category")
    flows = flows.rename(columns=COMMON | {name: f"zeek.{name}" for name in OWN})
    host_context(flows)
    return flows


def inputs_of(features, flows):
    parts = []
    for feature in features:
        if feature.is_number:
            values = torch.tensor(flows[feature.column].to_numpy(np.float32)).nan_to_num(0, 0, 0)
            logged = values.sign() * values.abs().log1p()
            parts += [logged[:, None], torch.sin(2 * logged)[:, None]][: feature.width]
        else:
            codes, values = pd.factorize(flows[feature.column])
            # fedids only supplies the pattern of each distinct value, and zeros for a missing one.
            patterns = encode([feature], pl.DataFrame({feature.column: [*values.tolist(), None]}))
            parts.append(torch.tensor(np.ascontiguousarray(patterns))[torch.from_numpy(codes)])
    return torch.cat(parts, dim=1)


@torch.inference_mode()
def main(model_file, log, out):
    started, model = time.perf_counter(), load_model(model_file)
    flows = read_zeek(log) if log.endswith(".log") else pd.read_csv(log).add_prefix("table.")
    tensors = [torch.tensor(array) for array in model.architecture.unflatten(model.weights).values()]
    shift, scale = torch.tensor(model.scaling.shift), torch.tensor(model.scaling.scale)
    batches = []
    for start in range(0, len(flows), 65_536):
        values = inputs_of(model.features, flows.iloc[start : start + 65_536]).sub_(shift).mul_(scale)
        for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
            values = torch.addmm(bias, values, weight).relu_()
        batches.append(torch.addmm(tensors[-1], values, tensors[-2]).softmax(dim=1))
    probabilities = torch.cat(batches).numpy()
    score = 1 - probabilities[:, 0]
    family = pd.Categorical.from_codes(
        (score > 0.5) * (1 + probabilities[:, 1:].argmax(axis=1)), model.classes
    )
    pd.DataFrame({"score": score, "attack": (score > 0.5).astype(np.int8), "family": family}).to_csv(
        out, index=False
    )
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
