from . import define as define
from . import plot as plot
from . import theory as theory
from ._util.errors import InputLawWarning as InputLawWarning
from ._util.errors import LearningRateWarning as LearningRateWarning
from ._util.errors import QsweepError as QsweepError
from .analysis.exponent import ExponentFit as ExponentFit
from .analysis.exponent import fit_exponent as fit_exponent
from .analysis.fit import ThresholdFit as ThresholdFit
from .analysis.fit import fit_threshold as fit_threshold
from .analysis.limit import LimitFit as LimitFit
from .analysis.limit import fit_limit as fit_limit
from .engines.train import Run as Run
from .engines.train import train as train
from .engines.train import train_many as train_many
from .model.instance import Instance as Instance
from .store.results import Results as Results
from .store.results import load as load
from .theory.boundary import unique_threshold as unique_threshold
from .theory.certificate import Certificate as Certificate
from .theory.certificate import certify as certify
from .workflow.run_study import run as run

__version__: str
