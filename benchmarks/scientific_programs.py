"""Programs of science and engineering, as people write them in NumPy: loops and all.

They were chosen to be of many kinds, and not because they suit a compiler. Most of the second half
cannot gain from fusion, and show what the default costs where it has nothing to offer.
`numpy_programs.py` times them.
"""

import numpy as np

random = np.random.default_rng(0)
PROGRAMS = {}


def program(*arguments):
    return lambda function: PROGRAMS.setdefault(function.__name__, (function, arguments))[0]


def well_conditioned(size):
    matrix = random.random((size, size))
    return matrix @ matrix.T + size * np.eye(size)


# Time loops over whole grids


@program(random.random((200, 200)), np.zeros((200, 200)), 60)
def relaxation(old, new, steps):
    for _ in range(steps):
        new[1:-1, 1:-1] = 0.25 * (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:])
        old, new = new, old
    return old


@program(random.random((32, 32, 32)), 30)
def diffusion_3d(u, steps):
    for _ in range(steps):
        middle = u[1:-1, 1:-1, 1:-1]
        along_x = u[2:, 1:-1, 1:-1] - 2 * middle + u[:-2, 1:-1, 1:-1]
        along_y = u[1:-1, 2:, 1:-1] - 2 * middle + u[1:-1, :-2, 1:-1]
        along_z = u[1:-1, 1:-1, 2:] - 2 * middle + u[1:-1, 1:-1, :-2]
        u[1:-1, 1:-1, 1:-1] = middle + 0.1 * along_x + 0.12 * along_y + 0.08 * along_z
    return u


@program(*np.zeros((3, 180, 220)), np.sin(np.arange(50) / 5))
def antenna(electric, magnetic_x, magnetic_y, signal):
    probe = np.empty(len(signal))
    for step in range(len(signal)):
        magnetic_x[:, :-1] -= 0.5 * (electric[:, 1:] - electric[:, :-1])
        magnetic_y[:-1] += 0.5 * (electric[1:] - electric[:-1])
        curl = magnetic_y[1:, 1:] - magnetic_y[:-1, 1:] - magnetic_x[1:, 1:] + magnetic_x[1:, :-1]
        electric[1:, 1:] += 0.5 * curl
        electric[90, 100:120] = signal[step]
        probe[step] = electric[80, 110]
    return probe


def solve_stream(stream, vorticity, h):
    for _ in range(6):
        around = stream[2:, 1:-1] + stream[:-2, 1:-1] + stream[1:-1, 2:] + stream[1:-1, :-2]
        stream[1:-1, 1:-1] = (around + h * h * vorticity[1:-1, 1:-1]) / 4


@program(*np.zeros((2, 65, 65)), 40, 1 / 64, 0.0005)
def driven_cavity(stream, w, steps, h, dt):
    for _ in range(steps):
        solve_stream(stream, w, h)
        w[0], w[-1] = -2 * stream[1] / h**2, -2 * stream[-2] / h**2 - 2 / h
        w[:, 0], w[:, -1] = -2 * stream[:, 1] / h**2, -2 * stream[:, -2] / h**2
        u = (stream[2:, 1:-1] - stream[:-2, 1:-1]) / (2 * h)
        v = (stream[1:-1, :-2] - stream[1:-1, 2:]) / (2 * h)
        carried = u * (w[1:-1, 2:] - w[1:-1, :-2]) + v * (w[2:, 1:-1] - w[:-2, 1:-1])
        spread = w[2:, 1:-1] + w[:-2, 1:-1] + w[1:-1, 2:] + w[1:-1, :-2] - 4 * w[1:-1, 1:-1]
        w[1:-1, 1:-1] += dt * (0.05 * spread / h**2 - carried / (2 * h))
    return stream


@program(np.zeros((90, 90)), random.random((90, 90)))
def poisson_until_converged(p, source):
    change, sweeps = 1.0, 0
    while change > 6e-3:
        before = p.copy()
        around = before[2:, 1:-1] + before[:-2, 1:-1] + before[1:-1, 2:] + before[1:-1, :-2]
        p[1:-1, 1:-1] = (around + source[1:-1, 1:-1]) / 4
        change = np.abs(p - before).sum() / np.abs(p).sum()
        sweeps += 1
    return p, sweeps


DIRECTIONS = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)]
WEIGHTS = [4 / 9 / 4 ** (abs(x) + abs(y)) for x, y in DIRECTIONS]


@program(1 + 0.01 * random.random((9, 100, 160)), 12)
def lattice_boltzmann(cells, steps):
    for _ in range(steps):
        density = cells.sum(axis=0)
        u = (cells[6:].sum(axis=0) - cells[:3].sum(axis=0)) / density
        v = (cells[2::3].sum(axis=0) - cells[::3].sum(axis=0)) / density
        for k, ((x, y), weight) in enumerate(zip(DIRECTIONS, WEIGHTS, strict=True)):
            along = x * u + y * v
            rest = weight * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * (u**2 + v**2))
            cells[k] = np.roll(cells[k] + 1.2 * (rest - cells[k]), (x, y), axis=(0, 1))
    return cells


@program(np.linspace(0, 1, 2000) ** 2, 1500)
def rod(u, steps):
    for _ in range(steps):
        u[1:-1] += 0.2 * (u[:-2] - 2 * u[1:-1] + u[2:])
    return u


@program(random.normal(size=(120, 3)), np.zeros((120, 3)), random.random(120), 25)
def star_cluster(position, velocity, mass, steps):
    energy = np.zeros(steps)
    for step in range(steps):
        offset = position[None, :, :] - position[:, None, :]
        pull = mass * ((offset**2).sum(axis=2) + 0.01) ** -1.5
        velocity += 0.001 * (offset * pull[:, :, None]).sum(axis=1)
        position += 0.001 * velocity
        energy[step] = 0.5 * np.sum(mass[:, None] * velocity**2)
    return energy


def lorenz(state):
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


@program(np.ones(3), 600, 0.005)
def runge_kutta(state, steps, dt):
    path = np.empty((steps, 3))
    for step in range(steps):
        k1 = lorenz(state)
        k2 = lorenz(state + dt / 2 * k1)
        k3 = lorenz(state + dt / 2 * k2)
        k4 = lorenz(state + dt * k3)
        path[step] = state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return path


@program(np.linspace(-2, 0.6, 160) + 1j * np.linspace(-1.2, 1.2, 140)[:, None], 50)
def mandelbrot(c, limit):
    z, counts = np.zeros_like(c), np.zeros(c.shape, int)
    for _ in range(limit):
        inside = np.abs(z) < 2
        z[inside] = z[inside] ** 2 + c[inside]
        counts += inside
    return counts


# Whole arrays at once


@program(*random.normal(size=(2, 300_000)), *random.uniform(0.5, 2, (2, 300_000)))
def pair_potential(x, y, depth, width):
    ratio = (width**2 / (x**2 + y**2 + 0.5)) ** 3
    return 4 * depth * (ratio**2 - ratio) * np.exp(-np.hypot(x, y))


@program(random.random((48, 68, 68)))
def limited_fluxes(q):
    slope = q[:, 1:] - q[:, :-1]
    left, right = slope[:, :-1], slope[:, 1:]
    limited = np.where(left * right > 0, np.where(np.abs(left) < np.abs(right), left, right), 0)
    flux = 0.4 * (q[:, 1:-1] + 0.3 * limited)
    return q[:, 2:-1] - (flux[:, 1:] - flux[:, :-1])


@program(random.normal(size=(900, 400)))
def correlations(samples):
    centered = samples - samples.mean(axis=0)
    centered /= np.sqrt((centered**2).sum(axis=0))
    return centered.T @ centered


@program(random.random((900, 900)), *random.random((3, 900)))
def quasi_newton_update(inverse, step, change, gradient):
    mapped = inverse @ change
    inverse += np.outer(step, step) / (step @ change) - np.outer(mapped, mapped) / (change @ mapped)
    return inverse @ gradient


@program(random.normal(size=(256, 256)))
def spectral_filter(field):
    k = np.fft.fftfreq(len(field))
    damping = np.exp(-40 * (k[:, None] ** 2 + k**2))
    return np.fft.ifft2(np.fft.fft2(field) * damping).real


@program(*random.random((2, 200_000)))
def radial_histogram(radius, brightness):
    counts, _ = np.histogram(radius, 200)
    totals, _ = np.histogram(radius, 200, weights=brightness)
    return totals / counts


# Loops over rows, columns and windows of one size


@program(random.integers(1, 99, (180, 180)).astype(np.int32))
def shortest_paths(distance):
    for via in range(len(distance)):
        distance[:] = np.minimum(distance, distance[:, via, None] + distance[via])
    return distance


@program(random.random((6, 14, 14, 24), np.float32), random.random((3, 3, 24, 32), np.float32))
def convolution_layer(images, filters):
    count, height, width, _ = images.shape
    result = np.empty((count, height - 2, width - 2, filters.shape[-1]), images.dtype)
    for row in range(height - 2):
        for column in range(width - 2):
            window = images[:, row : row + 3, column : column + 3, :, None]
            result[:, row, column] = (window * filters).sum(axis=(1, 2, 3))
    return result


@program(*random.random((2, 60, 70, 70)))
def tridiagonal_columns(coupling, right):
    ratio = np.zeros_like(right)
    for level in range(1, len(right)):
        pivot = 2 + 2 * coupling[level] + coupling[level] * ratio[level - 1]
        ratio[level] = -coupling[level] / pivot
        right[level] = (right[level] + coupling[level] * right[level - 1]) / pivot
    for level in range(len(right) - 2, -1, -1):
        right[level] -= ratio[level] * right[level + 1]
    return right


@program(*random.random((2, 60_000)), 120)
def binned_means(distance, value, bins):
    means = np.zeros(bins)
    for at in range(bins):
        chosen = (distance >= at / bins) & (distance < (at + 1) / bins)
        means[at] = value[chosen].mean()
    return means


# Loops whose slices change size


@program(well_conditioned(160))
def lu_with_pivoting(a):
    for k in range(len(a) - 1):
        best = k + np.argmax(np.abs(a[k:, k]))
        if best != k:
            a[[k, best]] = a[[best, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


@program(well_conditioned(80))
def cholesky(a):
    lower = np.zeros_like(a)
    for row in range(len(a)):
        for column in range(row + 1):
            rest = a[row, column] - lower[row, :column] @ lower[column, :column]
            lower[row, column] = np.sqrt(rest) if row == column else rest / lower[column, column]
    return lower


@program(random.normal(size=(200, 120)))
def gram_schmidt(vectors):
    for k in range(vectors.shape[1]):
        vectors[:, k] /= np.linalg.norm(vectors[:, k])
        vectors[:, k + 1 :] -= np.outer(vectors[:, k], vectors[:, k] @ vectors[:, k + 1 :])
    return vectors


@program(well_conditioned(1200), random.random(1200))
def back_substitution(upper, right):
    x = np.zeros_like(right)
    for row in reversed(range(len(x))):
        x[row] = (right[row] - upper[row, row + 1 :] @ x[row + 1 :]) / upper[row, row]
    return x


@program(random.normal(size=2**15) + 0j)
def radix_two_fft(signal):
    spectra = signal[None, :]
    while spectra.shape[1] > 1:
        even, odd = np.hsplit(spectra, 2)
        turned = np.exp(-1j * np.pi * np.arange(len(spectra)) / len(spectra))[:, None] * odd
        spectra = np.vstack([even + turned, even - turned])
    return spectra.ravel()


STARTS = np.cumsum(random.integers(0, 9, 2001))


@program(STARTS, random.integers(0, 500, STARTS[-1]), random.random(STARTS[-1]), np.ones(500))
def sparse_product(starts, columns, entries, x):
    y = np.empty(len(starts) - 1)
    for row in range(len(y)):
        first, last = starts[row], starts[row + 1]
        y[row] = entries[first:last] @ x[columns[first:last]]
    return y


# Loops over single numbers


def penalty(first, second):
    return 0 if first == second else 1


@program(*random.integers(0, 4, (2, 70)))
def edit_distance(first, second):
    table = np.add.outer(np.arange(len(first) + 1), np.arange(len(second) + 1))
    for i in range(1, len(first) + 1):
        for j in range(1, len(second) + 1):
            replaced = table[i - 1, j - 1] + penalty(first[i - 1], second[j - 1])
            table[i, j] = min(replaced, table[i - 1, j] + 1, table[i, j - 1] + 1)
    return table


@program(random.integers(0, 256, 2500, np.uint8))
def checksum(message):
    remainder = 0xFFFFFFFF
    for byte in message:
        remainder ^= int(byte)
        for _ in range(8):
            remainder = remainder >> 1 ^ 0xEDB88320 if remainder & 1 else remainder >> 1
    return remainder


@program(random.random((40, 40)), 6)
def gauss_seidel(u, sweeps):
    for _ in range(sweeps):
        for i in range(1, len(u) - 1):
            vertical = u[i - 1] + u[i + 1]
            for j in range(1, len(u) - 1):
                u[i, j] = (vertical[j] + u[i, j - 1] + u[i, j + 1]) / 4
    return u


@program(well_conditioned(60), random.random(60))
def conjugate_gradients(a, b):
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    while (size := residual @ residual) > 1e-200:
        mapped = a @ direction
        step = size / (direction @ mapped)
        x += step * direction
        residual -= step * mapped
        direction = residual + (residual @ residual) / size * direction
    return x


# Recursion


@program(np.zeros((65, 65)), random.random((65, 65)))
def multigrid(u, f):
    for _ in range(3):
        u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4 + f[
            1:-1, 1:-1
        ]
    if len(u) > 3:
        coarse = (f - u)[::2, ::2].copy()
        u[::2, ::2] += multigrid(np.zeros_like(coarse), coarse) / 2
    return u


@program(random.random(1024) + 0j)
def recursive_fft(x):
    if len(x) == 1:
        return x
    even, odd = recursive_fft(x[::2]), recursive_fft(x[1::2])
    turned = np.exp(-2j * np.pi * np.arange(len(odd)) / len(x)) * odd
    return np.concatenate([even + turned, even - turned])


@program(random.random(1000))
def quicksort(x):
    if len(x) <= 1:
        return x
    return np.concatenate([quicksort(x[x < x[0]]), x[x == x[0]], quicksort(x[x > x[0]])])
