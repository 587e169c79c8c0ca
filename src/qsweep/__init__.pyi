from . import define as define
from . import plot as plot
from . import theory as theory
from ._util.errors import InputLawWarning as InputLawWarning
from ._util.errors import LearningRateWarning as LearningRateWarning
from ._util.errors import QsweepError as QsweepError
from .analysis.exponent_fit import ExponentFit as ExponentFit
from .analysis.exponent_fit import fit_exponent as fit_exponent
from .analysis.large_d_fit import LimitFit as LimitFit
from .analysis.large_d_fit import fit_limit as fit_limit
from .analysis.threshold_fit import ThresholdFit as ThresholdFit
from .analysis.threshold_fit import fit_threshold as fit_threshold
from .engines.training.train import Run as Run
from .engines.training.train import train as train
from .engines.training.train import train_many as train_many
from .model.instance import Instance as Instance
from .store.result_tables import Results as Results
from .store.result_tables import load as load
from .theory.certificates import certify as certify
from .theory.smallest_unique_n import unique_threshold as unique_threshold
from .theory.uniqueness_certificate import Certificate as Certificate
from .workflow.run_study import run as run

__version__: str
