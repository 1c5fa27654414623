"""oneDNN's eltwise ops. `g` is the incoming gradient and `y` the stored forward result."""

from functools import partial

from bf16cli.ops.arithmetic import JAX_EXPM1
from bf16cli.ops.op import Family, Forms, Op, Requirement
from bf16cli.report.ids import Id

_activation = partial(Op, family=Family.ACTIVATION, system="oneDNN")

_ROOT_2_OVER_PI = "0.7978845608028654"
_ROOT_HALF = "0.7071067811865476"
_HARD = {"alpha": 1 / 6, "beta": 0.5}
_HARD_GATE = "min(max(alpha*x + beta, 0), 1)"
_CLIP = Forms("min(max(x, alpha), beta)")
_RISING_BOUNDS = Requirement(
    lambda given: given["beta"] >= given["alpha"],
    "needs beta >= alpha, but alpha is {alpha:g} and beta is {beta:g}.",
)
_KEEPS_SIGN = Requirement(
    lambda given: given["alpha"] >= 0,
    "from its output needs alpha >= 0: otherwise y does not tell x's sign.",
    only_from_output=True,
)
_SOFTPLUS = "max(x, 0) + log1p(exp(-abs(x)))"
# relu6(x + 3)/6, for any alpha and beta.
_SHIFTED_GATE = "min(max(x + exact(beta/alpha), 0), exact(1/alpha))*alpha"
_GELU_TANH_CUBED = f"tanh({_ROOT_2_OVER_PI}*(x + 0.044715*x**3))"
_GELU_TANH_PRODUCT = f"tanh({_ROOT_2_OVER_PI}*(x + 0.044715*(x*x*x)))"

ACTIVATIONS = (
    _activation(
        "relu",
        summary="max(x, 0), with slope alpha below 0",
        forward=Forms(
            "where(alpha == 0, max(x, 0), where(x > 0, x, x*alpha))",
            jax=("where(alpha == 0, max(x, 0), where(x >= 0, x, x*alpha))",),
        ),
        backward=Forms(
            "where(x > 0, g, g*alpha)",
            conventions=("where(x >= 0, where(alpha == 0, g*(x > 0), g), g*alpha)",),
            jax=("where(x > 0, g, g*alpha)",),
        ),
        from_output=Forms("where(y > 0, g, g*alpha)"),
        parameters={"alpha": 0},
        requirement=_KEEPS_SIGN,
        takes_integers=True,
    ),
    _activation(
        "tanh",
        summary="hyperbolic tangent",
        forward=Forms(
            "tanh(x)",
            textbook=(
                "(exp(2*x) - 1)/(exp(2*x) + 1)",
                "(exp(x) - exp(-x))/(exp(x) + exp(-x))",
                "(1 - exp(-2*x))/(1 + exp(-2*x))",
                "1 - 2/(exp(2*x) + 1)",
                "2*logistic(2*x) - 1",
            ),
        ),
        backward=Forms(
            "t = tanh(x); g*(1 - t)*(1 + t)",
            "g*4*logistic(2*x)*logistic(-2*x)",
            pytorch=("t = store(tanh(x)); g*(1 - t*t)",),
            jax=("t = tanh(x); a = g*(1 - t); a + a*t",),
        ),
        from_output=Forms(
            "g*(1 - y)*(1 + y)", in_f32=("g*(1 - y*y)",), jax=("a = g*(1 - y); a + a*y",)
        ),
        findings=(Id.SATURATED_OUTPUT, Id.VANISHING_GRADIENT),
    ),
    _activation(
        "elu",
        summary="x above 0, alpha*(exp(x) - 1) below",
        forward=Forms(
            "where(x > 0, x, alpha*expm1(x))",
            textbook=("where(x > 0, x, alpha*(exp(x) - 1))",),
            jax=(f"where(x > 0, x, alpha*{JAX_EXPM1})",),
        ),
        backward=Forms(
            "g*where(x > 0, 1, alpha*exp(x))",
            jax=(
                "g*where(x > 0, 1, alpha*(expm1(x) + 1))",
                f"g*where(x > 0, 1, alpha*({JAX_EXPM1} + 1))",
            ),
        ),
        from_output=Forms("g*where(y > 0, 1, y + alpha)"),
        parameters={"alpha": 1},
        requirement=_KEEPS_SIGN,
    ),
    _activation("square", summary="x*x", forward=Forms("x*x"), backward=Forms("g*2*x")),
    _activation(
        "abs",
        summary="clears the sign bit",
        forward=Forms("abs(x)"),
        backward=Forms(
            "where(x > 0, g, where(x < 0, -g, 0))", conventions=("where(x >= 0, g, -g)",)
        ),
    ),
    _activation(
        "sqrt",
        summary="square root",
        forward=Forms("sqrt(x)"),
        backward=Forms(
            "g/(2*sqrt(x))", pytorch=("g/(2*store(sqrt(x)))",), jax=("g*(0.5/sqrt(x))",)
        ),
        from_output=Forms("g/(2*y)"),
        findings=(Id.VANISHING_GRADIENT,),
    ),
    _activation(
        "swish",
        summary="x*logistic(alpha*x)",
        forward=Forms(
            "x*logistic(alpha*x)",
            "v = finite(x); v*logistic(alpha*v)",
            textbook=(
                "e = exp(alpha*x); x*e/(1 + e)",
                "e = exp(alpha*x); x*(e/(1 + e))",
            ),
            in_f32=("x/(1 + exp(-alpha*x))",),
            on_gpu=("0.5*x*(1 + tanh(0.5*alpha*x))",),
            jax=("x*(1/(1 + exp(-alpha*x)))",),
            mlx=("u = alpha*x; s = 1/(1 + exp(abs(u))); x*where(u < 0, s, 1 - s)",),
        ),
        backward=Forms(
            "s = logistic(alpha*x); g*(s + x*alpha*s*(1 - s))",
            "u = alpha*finite(x); g*logistic(u)*(1 + u*logistic(-u))",
            in_f32=("s = logistic(alpha*x); g*s*(1 + alpha*x*(1 - s))",),
            on_gpu=("s = 0.5*(1 + tanh(0.5*alpha*x)); g*s*(1 + alpha*x*(1 - s))",),
            # Autograd of x*sigmoid(alpha*x), which is how quick_gelu is written.
            pytorch=(
                "s = store(logistic(store(alpha*x)));"
                " store(g*s) + store(alpha*store(store(store(x*g)*store(1 - s))*s))",
            ),
            jax=("s = 1/(1 + exp(-alpha*x)); g*s + alpha*((x*g)*(s*(1 - s)))",),
        ),
        parameters={"alpha": 1},
    ),
    _activation(
        "linear",
        summary="alpha*x + beta",
        forward=Forms("alpha*x + beta", "alpha*finite(x) + beta", pytorch=("alpha*x + beta",)),
        backward=Forms("g*alpha"),
        parameters={"alpha": 1, "beta": 0},
        takes_integers=True,
    ),
    _activation(
        "soft_relu",
        summary="log(1 + exp(alpha*x))/alpha",
        forward=Forms(
            "u = alpha*x; where(u < 88.72283172607422, log1p(exp(u)), u)/alpha",
            "-log_sigmoid(-alpha*x)/alpha",
            textbook=(
                "log1p(exp(alpha*x))/alpha",
                "log(1 + exp(alpha*x))/alpha",
                "u = alpha*x; (u + log1p(exp(-u)))/alpha",
                "u = alpha*x; where(u < 20, log(1 + exp(u)), u)/alpha",
            ),
            on_gpu=("u = alpha*x; where(u < 20, log(1 + exp(u)), u)/alpha",),
            jax=("u = alpha*x; (max(u, 0) + log1p(exp(-abs(u))))/alpha",),
        ),
        backward=Forms(
            "g*logistic(alpha*x)",
            textbook=("e = exp(alpha*x); g*e/(e + 1)",),
            jax=("u = alpha*x; g*exp(u - (max(u, 0) + log1p(exp(-abs(u)))))",),
        ),
        parameters={"alpha": 1},
        requirement=Requirement(
            lambda given: given["alpha"] != 0, "divides by alpha, so `alpha` must not be 0."
        ),
    ),
    _activation(
        "mish",
        summary="x*tanh(soft_relu(x))",
        forward=Forms(
            "x*tanh(soft_relu(x))",
            "finite(x)*tanh(soft_relu(x))",
            textbook=(
                "x*tanh(log(1 + exp(x)))",
                "e = exp(x); n = e*(e + 2); x*n/(n + 2)",
                "s = square(1 + exp(x)); x*(s - 1)/(s + 1)",
                "s = square(1 + exp(min(x, 20))); x*(s - 1)/(s + 1)",
            ),
            jax=(f"x*tanh({_SOFTPLUS})",),
        ),
        backward=Forms(
            "t = tanh(soft_relu(x)); g*(t + x*logistic(x)*(1 - square(t)))",
            "s = soft_relu(x); g*(tanh(s) + finite(x)*logistic(x)*4*logistic(2*s)*logistic(-2*s))",
            jax=(f"s = {_SOFTPLUS}; t = tanh(s); a = (x*g)*(1 - t); g*t + (a + a*t)*exp(x - s)",),
        ),
    ),
    _activation(
        "logistic",
        summary="1/(1 + exp(-x))",
        forward=Forms(
            "1/(1 + exp(-x))",
            textbook=("exp(x)/(1 + exp(x))", "0.5*(1 + tanh(0.5*x))"),
            on_gpu=("0.5*(1 + tanh(0.5*x))",),
            jax=("1/(1 + exp(-x))",),
            mlx=("s = 1/(1 + exp(abs(x))); where(x < 0, s, 1 - s)",),
        ),
        backward=Forms(
            "s = logistic(x); g*s*(1 - s)",
            "g*logistic(x)*logistic(-x)",
            textbook=(
                "g*exp(-x)/square(1 + exp(-x))",
                "g*exp(x)/square(1 + exp(x))",
            ),
            on_gpu=("s = 0.5*(1 + tanh(0.5*x)); g*s*(1 - s)",),
            pytorch=("s = logistic(x); g*(1 - s)*s",),
            jax=("s = 1/(1 + exp(-x)); g*(s*(1 - s))",),
        ),
        from_output=Forms("g*y*(1 - y)", pytorch=("g*(1 - y)*y",), jax=("g*(y*(1 - y))",)),
        findings=(Id.SATURATED_OUTPUT, Id.VANISHING_GRADIENT),
    ),
    _activation(
        "exp",
        summary="e to the power x",
        forward=Forms("exp(x)"),
        backward=Forms("g*exp(x)", pytorch=("g*store(exp(x))",)),
        from_output=Forms("g*y"),
        findings=(Id.VANISHING_GRADIENT,),
    ),
    _activation(
        "gelu_tanh",
        summary="GELU, the tanh approximation",
        forward=Forms(
            f"0.5*x*(1 + tanh({_ROOT_2_OVER_PI}*x*(1 + 0.044715*x*x)))",
            # The constants are -2*sqrt(2/pi), and that times 0.044715.
            "v = finite(x); v/(1 + exp(v*(-1.5957691216057308 - 0.07135481627260025*(v*v))))",
            textbook=(
                f"0.5*x*(1 + {_GELU_TANH_CUBED})",
                f"0.5*x*(1 + {_GELU_TANH_PRODUCT})",
                f"x*(1 + {_GELU_TANH_PRODUCT})*0.5",
                f"e = exp(2*{_ROOT_2_OVER_PI}*(x + 0.044715*x**3)); 0.5*x*(1 + (e - 1)/(e + 1))",
            ),
            jax=(f"x*(0.5*(1 + {_GELU_TANH_PRODUCT}))",),
        ),
        backward=Forms(
            f"t = tanh(x*{_ROOT_2_OVER_PI}*(1 + 0.044715*x*x));"
            f" g*0.5*(1 + t)*(1 + x*(1 - t)*({_ROOT_2_OVER_PI}*(1 + 3*0.044715*x*x)))",
            f"v = finite(x); k = 2*{_ROOT_2_OVER_PI}*v; u = k*(1 + 0.044715*v*v);"
            " g*logistic(u)*(1 + logistic(-u)*k*(1 + 3*0.044715*v*v))",
            jax=(
                f"t = {_GELU_TANH_PRODUCT}; a = 0.5*(x*g)*(1 - t); b = {_ROOT_2_OVER_PI}*(a + a*t);"
                " g*(0.5*(1 + t)) + b + (0.044715*b)*(3*(x*x))",
            ),
            in_f32=(
                f"t = {_GELU_TANH_PRODUCT};"
                f" g*(0.5*(1 + t) + 0.5*x*(1 - t*t)*({_ROOT_2_OVER_PI}*(1 + 3*0.044715*(x*x))))",
            ),
        ),
    ),
    _activation(
        "gelu_erf",
        summary="GELU, x times the normal distribution function",
        forward=Forms(
            f"0.5*x*(1 + erf(x*{_ROOT_HALF}))",
            "finite(x)*ndtr(x)",
            in_f32=(f"x*(1 + erf(x*{_ROOT_HALF}))*0.5",),
            conventions=("where(isinf(x), nan, x*ndtr(x))",),
            jax=(f"0.5*x*erfc(-x*{_ROOT_HALF})",),
            textbook=("0.5*x*(1 + erf(x/1.4142135623730951))",),
        ),
        backward=Forms(
            f"v = x*{_ROOT_HALF}; g*0.5*(1 + erf(v) + v*1.1283791670955126*exp(-square(v)))",
            "g*(ndtr(x) + finite(x)*0.3989422804014327*exp(-0.5*x*x))",
            in_f32=(f"g*(0.5*(1 + erf(x*{_ROOT_HALF})) + x*(exp(-0.5*x*x)*0.3989422804014327))",),
            jax=(
                f"v = -x*{_ROOT_HALF}; 0.5*(g*erfc(v))"
                f" + 0.5*x*g*1.1283791670955126*exp(-square(v))*{_ROOT_HALF}",
            ),
        ),
    ),
    _activation(
        "log",
        summary="natural logarithm",
        forward=Forms("log(x)"),
        backward=Forms("g*(1/x)", in_f32=("g/x",)),
    ),
    _activation(
        "clip",
        summary="limits x to [alpha, beta]; gradient 1 at beta",
        forward=_CLIP,
        backward=Forms("g*where(alpha < x <= beta, 1, 0)"),
        parameters={"alpha": 0, "beta": 6},
        requirement=_RISING_BOUNDS,
        takes_integers=True,
    ),
    _activation(
        "clip_v2",
        summary="limits x to [alpha, beta]; gradient 0 at beta",
        forward=_CLIP,
        backward=Forms("g*where(alpha < x < beta, 1, 0)"),
        from_output=Forms("g*where(alpha < y < beta, 1, 0)"),
        parameters={"alpha": 0, "beta": 6},
        requirement=_RISING_BOUNDS,
    ),
    _activation(
        "pow",
        summary="alpha*x**beta; given two inputs, a**b",
        forward=Forms(
            "where(beta == 0, where(isnan(x), x, alpha), alpha*x**beta)",
            pytorch=("where(beta == 3, alpha*(x*x*x), alpha*x**beta)",),
        ),
        backward=Forms(
            "where(beta == 0, 0, g*(alpha*beta*x**(beta - 1)))",
            pytorch=("g*(alpha*(beta*x**(beta - 1)))",),
        ),
        parameters={"alpha": 1, "beta": 2},
    ),
    _activation("round", summary="nearest integer, ties to even", forward=Forms("round(x)")),
    _activation(
        "hardsigmoid",
        summary="alpha*x + beta, limited to [0, 1]",
        forward=Forms(_HARD_GATE, jax=(_SHIFTED_GATE,)),
        backward=Forms(
            "where(0 < alpha*x + beta < 1, g*alpha, 0)",
            jax=("where(0 < x + exact(beta/alpha) < exact(1/alpha), g*alpha, 0)",),
        ),
        parameters=_HARD,
    ),
    _activation(
        "hardswish",
        summary="x*hardsigmoid(x)",
        forward=Forms(
            f"x*{_HARD_GATE}",
            f"finite(x)*{_HARD_GATE}",
            in_f32=("x*min(max(x + exact(beta/alpha), 0), exact(1/alpha))*alpha",),
            jax=(f"x*({_SHIFTED_GATE})",),
        ),
        backward=Forms(
            "u = alpha*x + beta; where(u <= 0, 0, where(u >= 1, g, g*(2*alpha*x + beta)))",
            jax=(
                f"g*({_SHIFTED_GATE})"
                " + where(0 < x + exact(beta/alpha) < exact(1/alpha), x*g*alpha, 0)",
            ),
        ),
        parameters=_HARD,
    ),
    Op(
        "log_sigmoid",
        Family.ACTIVATION,
        "log(logistic(x)), without its underflow",
        Forms(
            "min(x, 0) - log1p(exp(-abs(x)))",
            textbook=("log(logistic(x))", "-log(1 + exp(-x))"),
            jax=("min(x, 0) - log1p(exp(-abs(x)))",),
        ),
        backward=Forms(
            "g*logistic(-x)",
            textbook=("g*(1 - logistic(x))",),
            pytorch=("z = store(exp(-abs(x))); g*where(x < 0, 1 - z/(1 + z), z/(1 + z))",),
            jax=("g*exp(-x - (max(-x, 0) + log1p(exp(-abs(x)))))",),
        ),
        system="PyTorch",
    ),
)
