"""Every number that shapes the model of sites. A run stores them, so it never moves with them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SitePriors:
    """What is believed before any image is seen. Sizes are relative to the noise within a cell."""

    # The sources.
    #: The prior medians of the scale of a site's shift, and of its effect on one class.
    shift_scale: float = 0.4
    effect_scale: float = 0.2
    #: The prior median of how many images the usual class mix is worth at a site.
    concentration: float = 10.0
    #: How far the classes are taken to lie in order, evenly along one line: 1 for grades.
    order: float = 0.0

    # How a class may move at an unseen site.
    #: Views show how sites could differ. They count this many times the variance between sites.
    view_weight: float = 5.0
    #: Only so many images of a site get views, since they show what views do to any.
    most_viewed: int = 400
    #: How much the directions in which the sources differ count.
    between_weight: float = 1.0
    #: Each feature may also move by itself: more so with few images per feature, and unlike sites.
    ridge_per_feature: float = 0.35
    ridge_per_site_variance: float = 0.2
    least_ridge: float = 0.1
    most_ridge: float = 1.5

    # The head.
    #: The share of those moves' covariance against which it is trained, and that penalty's weight.
    shift_share: float = 0.5
    shift_penalty: float = 0.3
    #: Whitened features have lost most of their variance, and its prior and rate expect some.
    whitening_gain: float = 2.0
    #: The penalty holds its logits below their due. The prior median of the factor that restores
    #: them, and the prior scale of its logarithm.
    logit_scale: float = 2.0
    logit_scale_spread: float = 0.3
    #: It places a class of this many training images to within one unit of its logits.
    few_images: float = 15.0

    # Predicting at an unseen site.
    #: A few sources understate how sites differ, so an unseen site's offsets to the logits have,
    #: in all, ``unseen_factor * (variance between sources + unseen_floor)`` times their noise.
    unseen_factor: float = 6.0
    unseen_floor: float = 0.1
    #: The most that the scale of each of those offsets may be.
    most_offset: float = 1e4
    #: Sources that differ by more than this do so in ways that the logits hardly follow.
    most_site_variance: float = 0.4
    #: A site whose shift has less variance than this is taken for one like the sources.
    alike: float = 0.09
    #: The share of the distance between classes that is left at a site unlike the sources.
    contrast: float = 0.9
    #: The share of a classifier's bias at the centre of the classes that such a site undoes. As it
    #: draws the classes together, one that lay far from the rest would otherwise never be chosen.
    levelling: float = 0.8
    #: An image's logits are divided by this times its squared distance from the sources, if over 1.
    distance_doubt: float = 1.0

    # Adapting to one more site.
    #: A site needs about this many images before its shift, or a class effect, is half believed.
    shift_images: float = 30.0
    effect_images: float = 35.0
    #: Two groups of at least so many images are two scanners, if the split explains this share of
    #: the variance along it, and what no classes explain of it is this many usual gaps of classes.
    scanner_images: int = 15
    scanner_clarity: float = 0.85
    scanner_gap: float = 1.25
    #: Each one's logits must also vary by this share more than one class's do. If they do not, and
    #: the split explains this much, the groups may be scanners or classes.
    scanner_spread: float = 1.2
    doubtful_clarity: float = 0.93
    #: Images of one class may as well be shifted ones of another. A site is known to have several
    #: classes once its logits vary by this share more than one class's do.
    mixed_spread: float = 0.3
    #: Where the sources are alike, they must also vary by this share of what the usual mix adds.
    skewed_spread: float = 0.2
    #: Until then, this many labels half settle its mix.
    settling_labels: float = 3.0
    #: At an unlike site, the prior medians of the weights on the sources' opinion and on its own.
    source_trust: float = 0.3
    site_trust: float = 2.5
    #: The latter grows with this power of the number of a committee's members.
    member_power: float = 0.5
    #: The prior scale of their logarithms, and of the site's offsets to the logits.
    trust_spread: float = 0.5
    #: As evidence of a site's mix, its inferred labels are worth this many images.
    inferred_labels: float = 12.0
    #: Labels are inferred this much more firmly than they are reported, or they would never settle.
    firmness: float = 2.5
    sweeps: int = 24
    #: Added to the site's covariance, in units of its mean variance; and the share of that which
    #: smooths the site's opinions into a linear map.
    site_ridge: float = 8.0
    smoothing: float = 0.1
    #: What a shift that is left wholly in place adds to the temperature, and how much of an
    #: unseen site's levelling it keeps.
    leftover_doubt: float = 2.0
    leftover_levelling: float = 1.0
    #: The share of ``distance_doubt`` that an adapted run keeps.
    leftover_distance_doubt: float = 0.0
    #: Whether, without labels, a run may be as sure as its answers are steady under views.
    trusts_views: bool = True
    #: The prior scale of the logarithm of a temperature that is fitted to a site's labels.
    temperature_spread: float = 0.75
