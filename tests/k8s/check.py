"""The checks that `run` makes in the controller's pod, which has the bucket's credentials."""

import gzip
import json
import os
import sys

import boto3


def training(listing, namespace):
    """Succeeds once both ranks of the example Job make steps."""
    jobs = [job for job in listing["jobs"] if job["name"] == "train" and job["ranks"] == [0, 1]]
    if not jobs or (jobs[0]["step"] or 0) < 3:
        sys.exit("Waiting for the Job's first steps.")
    assert jobs[0]["scope"] == namespace, jobs


def stored(shown, namespace):
    """Reads the session straight from MinIO, with none of orch's code."""
    bucket = os.environ["ORCH_STORE"].removeprefix("s3://")
    prefix = f"{namespace}/train/{shown['session']['id']}"
    s3 = boto3.client("s3")

    def read(key):
        data = s3.get_object(Bucket=bucket, Key=f"{prefix}/{key}")["Body"].read()
        return gzip.decompress(data) if key.endswith(".gz") else data

    summary = json.loads(read("summary.json"))
    assert summary["session"]["status"] == "complete", summary
    first, second = summary["ranks"]
    assert len(first["steps"]) == 8, first
    assert first["steps"] == second["steps"], summary["ranks"]
    for rank in (0, 1):
        assert b"gloo:all_reduce" in read(f"rank-0000{rank}/rank-{rank}.pt.trace.json.gz")
        assert b"/app/train.py" in read(f"rank-0000{rank}/stacks.json.gz")

    finding = summary["findings"][0]
    assert (finding["cause"], finding["ranks"]) == ("data_loading", [1]), finding
    assert finding["location"].endswith(" in read"), finding
    print(f"s3://{bucket}/{prefix}: a torch trace and py-spy stacks from each rank")
    print(f"Steps {first['steps']}: data_loading on rank 1, at {finding['location']}")


if __name__ == "__main__":
    name, document, namespace = sys.argv[1:]
    {"training": training, "stored": stored}[name](json.loads(document), namespace)
