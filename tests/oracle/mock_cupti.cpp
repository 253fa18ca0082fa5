// The profiler's library, which fails as it does where it may not be used. The real one cannot start on this driver.

#define FAILS(name) \
  extern "C" int name() { return kNotInitialized; }

constexpr int kNotInitialized = 15;

FAILS(cuptiSubscribe)
FAILS(cuptiUnsubscribe)
FAILS(cuptiEnableCallback)
FAILS(cuptiEnableDomain)
FAILS(cuptiActivityEnable)
FAILS(cuptiActivityDisable)
FAILS(cuptiActivityEnableCudaEventDeviceTimestamps)
FAILS(cuptiActivityEnableDriverApi)
FAILS(cuptiActivityEnableRuntimeApi)
FAILS(cuptiActivityFlushAll)
FAILS(cuptiActivityPushExternalCorrelationId)
FAILS(cuptiActivityPopExternalCorrelationId)
FAILS(cuptiActivityRegisterCallbacks)
FAILS(cuptiActivityRegisterTimestampCallback)
FAILS(cuptiActivitySetAttribute)
FAILS(cuptiFinalize)
FAILS(cuptiGetVersion)

extern "C" int cuptiGetResultString(int /*result*/, const char** text) {
  *text = "CUPTI_ERROR_NOT_INITIALIZED";
  return 0;
}
