// Minimax coefficients, lowest power first. Written by tools/fit_polynomials.py.
#pragma once

#include "math/floats.h"

namespace elemwise::ELEMWISE_TARGET {

// e^r = 1 + r + r^2 P(r)
template <class V>
ELEMWISE_INLINE V exp_polynomial(V x) {
  if constexpr (kIsFloat32<V>) {
    // On [-0.3467, 0.3467], relative error 2^-26.2 before rounding.
    return polynomial(x, 0.49999997f, 0.166665435f, 0.0416672006f, 0.00836653821f, 0.00138825178f);
  } else {
    // On [-0.3467, 0.3467], relative error 2^-55.6 before rounding.
    return polynomial(x, 0.5000000000000006, 0.16666666666666588, 0.04166666666657656,
                      0.008333333333389658, 0.001388888893163263, 0.0001984126971884169,
                      2.4801505187005444e-05, 2.755740761074239e-06, 2.7626074240441827e-07,
                      2.5053783712344462e-08);
  }
}

// r coth(r / 2) = 2 + r^2 P(r^2)
template <class V>
ELEMWISE_INLINE V sigmoid_polynomial(V x) {
  if constexpr (kIsFloat32<V>) {
    // On [0, 0.1203], relative error 2^-28.8 before rounding.
    return polynomial(x, 0.166666254f, -0.00276673865f);
  } else {
    // On [0, 0.1203], relative error 2^-60.0 before rounding.
    return polynomial(x, 0.16666666666666602, -0.0027777777777011096, 6.613756320209608e-05,
                      -1.6533900863595576e-06, 4.138086279447796e-08);
  }
}

// r coth(r) = 1 + r^2 P(r^2)
template <class V>
ELEMWISE_INLINE V tanh_polynomial(V x) {
  if constexpr (kIsFloat32<V>) {
    // On [0, 0.0301], relative error 2^-28.8 before rounding.
    return polynomial(x, 0.333332509f, -0.0221338347f);
  } else {
    // On [0, 0.0301], relative error 2^-60.0 before rounding.
    return polynomial(x, 0.33333333333333204, -0.02222222222160684, 0.002116402022233314,
                      -0.00021163392064851283, 2.1186844061196872e-05);
  }
}

// 2 atanh(s) = 2s + s^3 P(s^2)
template <class V>
ELEMWISE_INLINE V log_polynomial(V x) {
  if constexpr (kIsFloat32<V>) {
    // On [0, 0.02944], relative error 2^-30.2 before rounding.
    return polynomial(x, 0.666667759f, 0.399775386f, 0.298718542f);
  } else {
    // On [0, 0.02944], relative error 2^-59.5 before rounding.
    return polynomial(x, 0.6666666666666734, 0.3999999999941435, 0.2857142874246789,
                      0.2222219856423375, 0.1818356482613699, 0.15314036915282003,
                      0.14796094200268045);
  }
}

// 2 atanh(s) = 2s + 2/3 s^3 + s^5 P(s^2)
template <class V>
ELEMWISE_INLINE V precise_log_polynomial(V x) {
  if constexpr (kIsFloat32<V>) {
    // On [0, 0.02944], relative error 2^-36.8 before rounding.
    return polynomial(x, 0.400001526f, 0.28547129f, 0.234186918f);
  } else {
    // On [0, 0.02944], relative error 2^-66.3 before rounding.
    return polynomial(x, 0.40000000000002256, 0.28571428570099294, 0.222222225199681,
                      0.18181784363505565, 0.15386757485155356, 0.13256814405715311,
                      0.13196357841019135);
  }
}

// sin(r) = r + r^3 P(r^2)
template <class V>
ELEMWISE_INLINE V sin_polynomial(V x) {
  if constexpr (kIsFloat32<V>) {
    // On [0, 2.49], relative error 2^-27.2 before rounding.
    return polynomial(x, -0.166666597f, 0.00833305903f, -0.000198090143f, 2.60441175e-06f);
  } else {
    // On [0, 2.47], relative error 2^-61.6 before rounding.
    return polynomial(x, -0.16666666666666666, 0.008333333333333193, -0.0001984126984120883,
                      2.7557319211068644e-06, -2.5052106866356e-08, 1.6058939374107451e-10,
                      -7.642982662503334e-13, 2.721080085853199e-15);
  }
}

// asin(s) = s + s^3 P(s^2)
template <class V>
ELEMWISE_INLINE V asin_polynomial(V x) {
  if constexpr (kIsFloat32<V>) {
    // On [0, 0.25], relative error 2^-27.6 before rounding.
    return polynomial(x, 0.166667536f, 0.0749524161f, 0.045477096f, 0.024147613f, 0.0422185473f);
  } else {
    // On [0, 0.25], relative error 2^-55.9 before rounding.
    return polynomial(x, 0.16666666666665383, 0.07500000000343049, 0.04464285682348075,
                      0.03038195933125114, 0.022371753524885737, 0.017359771065134047,
                      0.013884598998377616, 0.012173275453048816, 0.006510870724069529,
                      0.01957385805767444, -0.01629399835661941, 0.03195891456643849);
  }
}

// -log(erfc(a)) = a + a P(a)
template <class V>
ELEMWISE_INLINE V erfc_polynomial(V x) {
  if constexpr (kIsFloat32<V>) {
    // On [0, 4.0], relative error 2^-27.9 before rounding.
    return polynomial(x, 0.128379166f, 0.636619389f, 0.102777831f, -0.0191530641f, -0.000160395386f,
                      0.00166702666f, -0.000632836367f, 0.000117641117f, -9.25624499e-06f);
  } else {
    // On [0, 6.0], relative error 2^-53.6 before rounding.
    return polynomial(x, 0.1283791670955125, 0.6366197723676116, 0.10277260330005869,
                      -0.019128446963040942, -0.00020919523050981666, 0.0016962105310155558,
                      -0.000590146816541917, 2.5955214696259582e-05, 6.428999821476384e-05,
                      -2.9323521260135428e-05, 2.795842713640712e-06, 3.56470641632182e-06,
                      -2.42981415777649e-06, 8.537247514145305e-07, -1.7409740447258073e-07,
                      8.371937955555889e-09, 7.782568585615297e-09, -3.153231216032463e-09,
                      6.811276770680568e-10, -9.548812533834451e-11, 8.721697565965109e-12,
                      -4.755271013440896e-13, 1.1801192291277446e-14);
  }
}

}  // namespace elemwise::ELEMWISE_TARGET
