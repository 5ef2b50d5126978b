"""Adds `activation` to a stock layer's constructor."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jaxconv._stages.activations import Activation, check_activation


def init_with_activation(stock: Any) -> Callable[..., None]:
    @functools.wraps(stock.__init__)
    def init(self: Any, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        check_activation(activation)
        stock.__init__(self, *args, **kwargs)
        self.activation = activation

    signature = inspect.signature(stock.__init__)
    extra = inspect.Parameter("activation", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = [*signature.parameters.values(), extra]
    init.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return init
