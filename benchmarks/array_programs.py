"""Programs of a few operations on large arrays, written as NumPy users write them.

Numba supports only a part of NumPy, so for some of them there are also loops written for it.
`numpy_programs.py` times them.
"""

import math

import numpy as np

try:
    from numba import prange
    from numba.extending import register_jitable
except ImportError:
    prange, register_jitable = range, lambda function: function

random = np.random.default_rng(0)
PROGRAMS = {}


def program(*arguments):
    return lambda function: PROGRAMS.setdefault(function.__name__, (function, arguments))[0]


@program(random.random((1000, 1000)))
def heat(u):
    """One step, since torch.compile is very slow to compile four."""
    u[1:-1, 1:-1] += 0.1 * (
        u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    )
    return u


@program(random.random((1080, 1920), np.float32))
def sobel(image):
    left = image[:-2, :-2] + 2 * image[1:-1, :-2] + image[2:, :-2]
    right = image[:-2, 2:] + 2 * image[1:-1, 2:] + image[2:, 2:]
    top = image[:-2, :-2] + 2 * image[:-2, 1:-1] + image[:-2, 2:]
    bottom = image[2:, :-2] + 2 * image[2:, 1:-1] + image[2:, 2:]
    return np.sqrt((right - left) ** 2 + (bottom - top) ** 2)


@program(random.integers(0, 2, (1500, 1500), np.uint8))
def life(board):
    rows = board + np.roll(board, 1, 0) + np.roll(board, -1, 0)
    neighbours = rows + np.roll(rows, 1, 1) + np.roll(rows, -1, 1) - board
    return ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(np.uint8)


@program(random.normal(size=(20_000, 8)), random.normal(size=(12, 8)))
def k_means(points, centers):
    distances = ((points[:, None, :] - centers[None, :, :]) ** 2).sum(axis=2)
    members = distances.argmin(axis=1)[:, None] == np.arange(len(centers))
    return (members.T @ points) / members.sum(axis=0)[:, None]


@program(random.normal(size=(600, 3)), random.random(600))
def n_body(position, mass):
    offset = position[None, :, :] - position[:, None, :]
    pull = mass * ((offset**2).sum(axis=2) + 0.01) ** -1.5
    return (offset * pull[:, :, None]).sum(axis=1)


@program(*random.uniform(-80, 80, (4, 500_000)))
def haversine(latitude1, longitude1, latitude2, longitude2):
    phi1, phi2 = np.radians(latitude1), np.radians(latitude2)
    turn = np.radians(longitude2 - longitude1)
    a = np.sin((phi2 - phi1) / 2) ** 2 + np.cos(phi1) * np.cos(phi2) * np.sin(turn / 2) ** 2
    return 2 * 6371 * np.arcsin(np.sqrt(a))


@register_jitable
def normal_cdf(d):
    k = 1 / (1 + 0.2316419 * np.abs(d))
    series = k * (
        0.31938153 + k * (-0.35656378 + k * (1.7814779 + k * (-1.821256 + k * 1.3302744)))
    )
    tail = np.exp(-0.5 * d * d) / math.sqrt(2 * math.pi) * series
    return np.where(d > 0, 1 - tail, tail)


@program(*random.uniform(20, 100, (2, 500_000)), random.uniform(0.25, 5, 500_000), 0.02, 0.3)
def black_scholes(price, strike, years, rate, volatility):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(price / strike) + (rate + 0.5 * volatility**2) * years) / spread
    discounted = strike * np.exp(-rate * years)
    call = price * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - price + discounted


@program(random.normal(size=(2048, 1000)).astype(np.float32))
def softmax(x):
    exponentials = np.exp(x - x.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


@program(random.normal(size=(20_000, 50)))
def standardize(x):
    return np.clip((x - x.mean(axis=0)) / x.std(axis=0), -3, 3)


# The hard cases: a product of matrices, complex numbers, which kernels lack, and tiny arrays.


@program(random.normal(size=(20_000, 100)), random.random(20_000).round(), random.random(100) / 9)
def regression(x, y, weights):
    p = 1 / (1 + np.exp(-(x @ weights)))
    loss = -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p))
    return weights - 0.1 * (x.T @ (p - y)) / len(y), loss


@program(random.normal(size=(300, 300)) / 9 + 1j * random.normal(size=(300, 300)) / 9)
def julia(z):
    for _ in range(8):
        z = z * z + (0.1 + 0.2j)
    return np.abs(z) < 0.25


@program(random.normal(size=50), random.normal(size=50))
def pendulums(angle, speed):
    """Five steps, since torch.compile is slow to compile ten."""
    for _ in range(5):
        speed = speed - 0.01 * (9.81 * np.sin(angle) + 0.1 * speed)
        angle = angle + 0.01 * speed
    return angle, speed


# For the programs that use `axis=`, `keepdims=` or `@`.


def life_loops(board):
    (height, width), after = board.shape, np.empty_like(board)
    for i in prange(height):
        rows = board[(i - 1) % height] + board[i] + board[(i + 1) % height]
        for j in range(width):
            count = rows[j - 1] + rows[j] + rows[j + 1 if j + 1 < width else 0] - board[i, j]
            after[i, j] = (count == 3) | ((board[i, j] == 1) & (count == 2))
    return after


def k_means_loops(points, centers):
    labels = np.empty(len(points), np.int64)
    for i in prange(len(points)):
        least = np.inf
        for k in range(len(centers)):
            distance = 0.0
            for d in range(points.shape[1]):
                distance += (points[i, d] - centers[k, d]) ** 2
            if distance < least:
                least, labels[i] = distance, k
    totals, counts = np.zeros_like(centers), np.zeros((len(centers), 1))
    for i in range(len(points)):
        counts[labels[i], 0] += 1
        for d in range(points.shape[1]):
            totals[labels[i], d] += points[i, d]
    return totals / counts


def n_body_loops(position, mass):
    result = np.empty_like(position)
    for i in prange(len(mass)):
        ax = ay = az = 0.0
        for j in range(len(mass)):
            dx = position[j, 0] - position[i, 0]
            dy = position[j, 1] - position[i, 1]
            dz = position[j, 2] - position[i, 2]
            pull = mass[j] * (dx * dx + dy * dy + dz * dz + 0.01) ** -1.5
            ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
        result[i, 0], result[i, 1], result[i, 2] = ax, ay, az
    return result


def softmax_loops(x):
    result = np.empty_like(x)
    for i in prange(len(x)):
        exponentials = np.exp(x[i] - x[i].max())
        result[i] = exponentials / exponentials.sum()
    return result


def standardize_loops(x):
    (rows, columns), result = x.shape, np.empty_like(x)
    mean, squares = x.sum(axis=0) / rows, np.zeros(columns)
    for i in range(rows):
        for j in range(columns):
            squares[j] += (x[i, j] - mean[j]) ** 2
    deviation = np.sqrt(squares / rows)
    for i in prange(rows):
        for j in range(columns):
            result[i, j] = min(max((x[i, j] - mean[j]) / deviation[j], -3.0), 3.0)
    return result


def regression_loops(x, y, weights):
    """Numba's `@` needs SciPy."""
    gradient, loss = np.zeros_like(weights), 0.0
    for i in range(len(y)):
        score = 0.0
        for j in range(len(weights)):
            score += x[i, j] * weights[j]
        p = 1 / (1 + np.exp(-score))
        loss -= y[i] * np.log(p) + (1 - y[i]) * np.log(1 - p)
        for j in range(len(weights)):
            gradient[j] += x[i, j] * (p - y[i])
    return weights - 0.1 * gradient / len(y), loss / len(y)


LOOPS = {name: globals()[f"{name}_loops"] for name in PROGRAMS if f"{name}_loops" in globals()}
