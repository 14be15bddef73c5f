"""A kernel classifier, which is also the mean of a Gaussian with identity covariance."""

import dataclasses

import numpy as np

from pbjax._numerics.reduction import blocks
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models.linear._kernels import Kernel

_CELLS_PER_BLOCK = 1 << 20


@dataclasses.dataclass(frozen=True)
class Machine:
    """For each class k, the weight vector Σⱼ coefficients[j, k]·φ(landmarks[j]).

    The noise around it lives in the kernel's whole feature space, whatever the landmarks span. So
    landmarks may be chosen freely for a posterior, and few of them cost accuracy but not validity.
    """

    encoder: Encoder
    kernel: Kernel
    landmarks: np.ndarray
    coefficients: np.ndarray

    def scores(self, inputs: Inputs, *, normalised: bool = True) -> np.ndarray:
        """Each class's score for each row, if `normalised` in standard deviations of the noise."""
        scores = np.empty((len(inputs), self.coefficients.shape[1]))
        for rows in blocks(len(inputs), max(64, _CELLS_PER_BLOCK // max(self.landmarks.shape))):
            points = self.encoder(inputs[rows])
            scores[rows] = self.kernel(points, self.landmarks) @ self.coefficients
            scores[rows] /= self.kernel.norms(points)[:, None] if normalised else 1
        return scores

    def kl(self) -> float:
        """Half the squared norm, rounded up: the KL that it costs to move a Gaussian this far."""
        gram = self.kernel(self.landmarks, self.landmarks)
        square = np.vdot(self.coefficients, gram @ self.coefficients)
        # No entry of the Gram matrix is off by more than 1e-13 of its two norms.
        magnitude = np.sum((self.kernel.norms(self.landmarks) @ abs(self.coefficients)) ** 2)
        return float(max(0, square) + 1e-13 * magnitude) / 2

    def plus(self, other: "Machine") -> "Machine":
        """The sum of two machines with the same encoder and kernel."""
        landmarks = np.vstack([self.landmarks, other.landmarks])
        coefficients = np.vstack([self.coefficients, other.coefficients])
        return Machine(self.encoder, self.kernel, landmarks, coefficients)

    def times(self, factor: float) -> "Machine":
        return dataclasses.replace(self, coefficients=factor * self.coefficients)


def leads(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """By how much each row's class outscores its best rival. A label of −1 trails by infinity."""
    own = labels[:, None] == np.arange(scores.shape[1])
    lead = np.where(own, scores, 0).sum(axis=1) - np.where(own, -np.inf, scores).max(axis=1)
    return np.where(labels < 0, -np.inf, lead)
