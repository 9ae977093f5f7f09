"""Instant queries to the Prometheus that scrapes the agents."""

import argparse
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec

from allocscope.errors import UserError
from allocscope.report.api import Answer, Api
from allocscope.report.environment import prometheus_endpoint
from allocscope.report.transport import TooSlow, Transport

TIMEOUT_SECONDS = 30
_QUERIES_AT_ONCE = 4

_Key = TypeVar("_Key")
_Point = tuple[float, float]


class ResultSeries(msgspec.Struct, gc=False):
    metric: dict[str, str]
    # An instant vector has the one, and a range vector the other.
    value: _Point = (0, 0)
    values: list[_Point] = []


class _Data(msgspec.Struct):
    result: list[ResultSeries] | None


class FleetStore:
    def __init__(self, args: argparse.Namespace) -> None:
        variables = {**os.environ, "PROMETHEUS_ADDR": args.prometheus.strip() or "?"}
        transport = Transport(prometheus_endpoint(args, variables), TIMEOUT_SECONDS, "--prometheus")
        self._labels = dict(args.prometheus_label or ())
        self._api = Api(transport)
        self.name = transport.name

    def take_warnings(self) -> list[str]:
        warnings, self._api.warnings = self._api.warnings, set()
        # Prometheus 3 remarks on a rate of any name that does not end as a counter's does.
        return [f"Prometheus warns: {each}" for each in sorted(warnings) if "PromQL info" not in each]

    def select(self, name: str, labels: Mapping[str, str] | None = None) -> str:
        """`name` is a regular expression."""
        matchers = [f"__name__={'' if name.isidentifier() else '~'}{json.dumps(name)}"]
        for label, value in (self._labels | dict(labels or {})).items():
            matchers.append(f"{label}={json.dumps(value, ensure_ascii=False)}")
        return f"{{{','.join(matchers)}}}"

    def ask(self, queries: Mapping[_Key, str], moment: float) -> dict[_Key, list[ResultSeries]]:
        with ThreadPoolExecutor(_QUERIES_AT_ONCE) as pool:
            try:
                return dict(
                    zip(queries, pool.map(lambda q: self._ask(q, moment), queries.values()), strict=True)
                )
            except TooSlow as error:
                raise UserError(error.cause, "narrow it with --prometheus-label or --node") from None
            finally:
                pool.shutdown(cancel_futures=True)

    def _ask(self, query: str, moment: float) -> list[ResultSeries]:
        form = {"query": query, "time": f"{moment:.3f}"}
        return self._api.ask("query", form, Answer[_Data], lambda data: data.result or [])
