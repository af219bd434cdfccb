"""A plan as JSON, for other programs."""

import json

from sparcel.partition import insight
from sparcel.partition.plan import Plan

VERSION = 1


def plan_json(plan: Plan) -> str:
    estimate = plan.estimate
    summary = {
        "sparcel": "plan summary",
        "version": VERSION,
        "devices": [{"name": d.name, "host": d.host, "memory": d.memory} for d in plan._hardware.devices],
        "replicas": plan._candidate.replicas,
        "layouts": dict(plan.layouts),
        "estimate": {
            "step_seconds": estimate.step_seconds,
            "memory": dict(estimate.memory),
            "bytes_sent": estimate.bytes_sent,
        },
        "traffic": [{"from": a, "to": b, "bytes": size} for (a, b), size in insight.traffic(plan).items()],
        "notes": list(plan._notes),
        "advice": list(insight.advice(plan)),
        "placement": dict(plan.placement),
    }
    return json.dumps(summary, indent=2)
