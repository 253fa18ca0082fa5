"""All that `dryfit` offers. Importing this imports torch, and connects the library to Python's models."""

import os

import torch  # noqa: F401  Its libraries must be loaded before ours.

import dryfit.operators as operators
from dryfit import _C, _binaries, _models
from dryfit._api import estimate, register_workload, virtual_gpu
from dryfit._C import (
    CaseComparison,
    Category,
    Comparison,
    Estimate,
    Fit,
    Gpu,
    GradientCase,
    LinearOperator,
    MeasuredMemory,
    OperatorMemory,
    OperatorReport,
    OperatorTiming,
    Phase,
    Plan,
    Profile,
    Profiler,
    ProfilerArgs,
    Recording,
    ReplayResult,
    Samples,
    Schedule,
    Study,
    Timeable,
    TimedOutcome,
    TrainingTimeable,
    VirtualGpu,
    WhatIf,
    custom_timeit,
    find_gpu,
    gpus,
    is_virtual,
    list_timeables,
    load,
    mark_seconds,
    predict_time,
    pytree_nbytes,
    register_gpu,
    replay,
    summarize,
)
from dryfit._errors import Error, SkippedCase, UsageError
from dryfit._fit import fit
from dryfit._measuring import operator_analysis, timeables
from dryfit._measuring.cases import (
    classify_parameters,
    estimate_cases,
    lean,
    parse_case,
    separate_grad_arguments,
    separate_surgical,
    skip_case_check,
)
from dryfit._measuring.measure import Measurement, MemoryMeasurement, RuntimeMeasurement, maybe_synchronize, measure
from dryfit._measuring.operator_analysis import (
    OperatorAnalysis,
    OperatorThetaParametrised,
    Parametrisation,
    analyze_grad_memory,
    analyze_grad_timing,
    analyze_memory,
    analyze_operator,
    analyze_timing,
    make_memory_parametrised_grad,
    register_operator,
)
from dryfit._measuring.pytrees import assert_pytree_allclose
from dryfit._measuring.timeables import register_timeable, time_all_timeables, time_command, time_timeable
from dryfit._measuring.what_if import estimate_mem_savings, estimate_speedup
from dryfit._reports import assert_fits, compare
from dryfit._rules import record_kernel, register_rule
from dryfit._script.api import run

cmake_prefix_path: str = os.path.dirname(__file__)  # Of an installed wheel, for find_package(dryfit).
__all__ = [
    "CaseComparison",
    "Category",
    "Comparison",
    "Error",
    "Estimate",
    "Fit",
    "Gpu",
    "GradientCase",
    "LinearOperator",
    "MeasuredMemory",
    "Measurement",
    "MemoryMeasurement",
    "OperatorAnalysis",
    "OperatorMemory",
    "OperatorReport",
    "OperatorThetaParametrised",
    "OperatorTiming",
    "Parametrisation",
    "Phase",
    "Plan",
    "Profile",
    "Profiler",
    "ProfilerArgs",
    "Recording",
    "ReplayResult",
    "RuntimeMeasurement",
    "Samples",
    "Schedule",
    "SkippedCase",
    "Study",
    "Timeable",
    "TimedOutcome",
    "TrainingTimeable",
    "UsageError",
    "VirtualGpu",
    "WhatIf",
    "analyze_grad_memory",
    "analyze_grad_timing",
    "analyze_memory",
    "analyze_operator",
    "analyze_timing",
    "assert_fits",
    "assert_pytree_allclose",
    "classify_parameters",
    "cmake_prefix_path",
    "compare",
    "custom_timeit",
    "estimate",
    "estimate_cases",
    "estimate_mem_savings",
    "estimate_speedup",
    "find_gpu",
    "fit",
    "gpus",
    "is_virtual",
    "lean",
    "list_timeables",
    "load",
    "make_memory_parametrised_grad",
    "mark_seconds",
    "maybe_synchronize",
    "measure",
    "operators",
    "parse_case",
    "predict_time",
    "pytree_nbytes",
    "record_kernel",
    "register_gpu",
    "register_operator",
    "register_rule",
    "register_timeable",
    "register_workload",
    "replay",
    "run",
    "separate_grad_arguments",
    "separate_surgical",
    "skip_case_check",
    "summarize",
    "time_all_timeables",
    "time_command",
    "time_timeable",
    "virtual_gpu",
]

_models.register()
_C.set_plotly_js(_binaries.plotly_js())
_C.set_operator_source(operator_analysis.from_file)
_C.set_profile_frontend(timeables.load, timeables.mark_modules)
