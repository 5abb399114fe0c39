"""Makes the scalings of inputs, and the sums that they are fitted from.

The sums are the count, sum and sum of squares of each input and then, for PCA, the upper triangle of the
inputs' products.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedids.core.records import require
from fedids.features.inputs import Feature, Floats
from fedids.features.scaling import Scaling

Doubles = NDArray[np.float64]

# Sums of squared byte rates span 10^-6 to 10^80, so each travels as digits that add up exactly as integers.
DIGITS = 9
_PLACES = 2.0 ** (40 * np.arange(DIGITS) - 60)

LOG_SCALE = 0.125
# Under true statistics, sites that held one class each still had a median spread of over 1/25.
_DISTORTION = 100


def to_digits(sums: Doubles) -> NDArray[np.int64]:
    remainders: Doubles = np.fmod(sums[:, None], _PLACES * 2.0**40)
    return np.asarray(np.trunc(remainders / _PLACES), np.int64).ravel()


def from_digits(digits: NDArray[np.integer]) -> Doubles:
    sums = np.zeros(len(digits) // DIGITS)
    for digit, place in zip(digits.reshape(-1, DIGITS).T, _PLACES, strict=True):
        sums += digit * place
    return sums


def signed_log(features: Sequence[Feature]) -> Scaling:
    """Return the default scaling, which needs no statistics."""
    is_number = np.array([f.is_number and n == 0 for f in features for n in range(f.width)], np.float32)
    scale = np.where(is_number, LOG_SCALE, 1).astype(np.float32)
    return Scaling(log=is_number, shift=np.zeros_like(scale), scale=scale)


def min_max(low: Floats, high: Floats) -> Scaling:
    spread = high.astype(np.float64) - low
    return Scaling(np.zeros_like(low), low, (1 / np.where(spread > 0, spread, 1)).astype(np.float32))


def moments(batches: Iterable[Floats], inputs: int, products: bool) -> tuple[Doubles, Doubles]:
    """Return each input's count, sum and sum of squares as [inputs, 3], and the upper triangle of their
    products.
    """
    sums, crossed = np.zeros((inputs, 3)), np.zeros((inputs, inputs) if products else (0, 0))
    for batch in batches:
        values = batch.astype(np.float64)
        sums += np.column_stack([np.full(inputs, len(values)), values.sum(0), np.square(values).sum(0)])
        if products:
            crossed += values.T @ values
    return sums, crossed[np.triu_indices(len(crossed))]


def standard(sums: Doubles, products: Doubles, components: int | None) -> Scaling:
    """Return the standardisation that follows from `moments`, with PCA if `components` is given."""
    count = np.maximum(sums[:, 0], 1)
    mean = sums[:, 1] / count
    variance = sums[:, 2] / count - mean**2
    scale = 1 / np.sqrt(np.where(variance > 1e-12 * mean**2, variance, 1))
    projection = None
    if components:
        crossed = np.zeros((len(mean), len(mean)))
        crossed[np.triu_indices(len(mean))] = products
        covariance = (crossed + np.triu(crossed, 1).T) / count - np.outer(mean, mean)
        axes = np.linalg.eigh(covariance * np.outer(scale, scale))[1][:, ::-1][:, :components]
        # An axis's sign is arbitrary; fixing it lets every site derive the same projection.
        signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(components)])
        projection = (axes * signs).astype(np.float32)
    return Scaling(
        np.zeros(len(mean), np.float32), mean.astype(np.float32), scale.astype(np.float32), projection
    )


def check_fit(scaling: Scaling, sums: Doubles) -> None:
    """Refuse pooled statistics that flatten or blow up most of a site's inputs.

    `sums` are that site's `moments`.

    Masked sums cannot be screened, and a model trained on such inputs would be useless without a warning.
    """
    mean = sums[:, 1] / sums[:, 0]
    variance = sums[:, 2] / sums[:, 0] - mean**2
    varying = variance > 1e-12 * mean**2
    spread, offset = np.sqrt(np.abs(variance)) * scaling.scale, np.abs(mean - scaling.shift) * scaling.scale
    kept = (spread > 1 / _DISTORTION) & (spread + offset < _DISTORTION)
    require(
        2 * kept[varying].sum() >= varying.sum(),
        "the pooled means and variances do not fit this site's rows, so a site may have sent false ones; "
        "train with scaling = 'signed-log', which needs none",
    )
